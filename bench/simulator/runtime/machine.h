// The simulated machine, as CUDA, NVML and nvidia-smi all describe it.
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Everything else is hidden, since the libraries are preloaded into programs that have names of their own.
#define EXPORT __attribute__((visibility("default")))

#define MOST_GPUS 256
#define GPU_NAME "Simulated GPU"
#define DRIVER_VERSION "580.0"
#define CUDA_VERSION 13000
// An A100's. It has bfloat16, while a later one would make scripts pick kernels that only it can run.
#define CAPABILITY_MAJOR 8
#define CAPABILITY_MINOR 0

typedef struct {
    int count;               // in the machine
    int visible_count;       // to this process
    int visible[MOST_GPUS];  // the machine's index of each
} Gpus;

// Reads the environment as it is now.
Gpus find_gpus(void);

#define UUID_TEXT_BYTES 41
void uuid_bytes(int gpu, unsigned char uuid[16]);
void uuid_text(int gpu, char text[UUID_TEXT_BYTES]);

size_t total_memory(void);
size_t free_memory(void);
