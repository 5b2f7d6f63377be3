// What the files of the simulated CUDA runtime share.
//
// No header of NVIDIA's is needed: the few numbers and layouts that callers rely on are declared where they
// are used. A function of the runtime that we do not define goes to the real libcudart. That finds no driver
// that it can use, and cudaGetErrorString words its error as a gap.
#pragma once
#include "machine.h"

#include <pthread.h>

// bench/simulator/__init__.py has the same words.
#define GAP "The simulated GPUs cannot run"
#define MISMATCH "The ranks are out of step"
#define PEER_GONE "Connection closed by peer"

// The runtime and the driver give these the same numbers.
typedef enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    NOT_READY = 600,
    QUEUED_WORK_FAILED = 719,
    NOT_SUPPORTED = 801,
} Status;

// Returns from the calling function unless a step succeeds.
#define TRY(step)                             \
    do {                                      \
        Status status_ = (step);              \
        if (status_ != SUCCESS) return status_; \
    } while (0)

// A device pointer is a host address with this bit set. Host code that follows one crashes, as it should.
#define DEVICE_BIT ((uintptr_t)1 << 55)
static inline bool is_on_device(const void *pointer) { return (uintptr_t)pointer & DEVICE_BIT; }
static inline char *on_host(const void *pointer) { return (char *)((uintptr_t)pointer & ~DEVICE_BIT); }
static inline void *on_device(const void *address) { return (void *)((uintptr_t)address | DEVICE_BIT); }

// errors.c
Status failed(Status status);  // keeps it for cudaGetLastError, and returns it
_Noreturn void gap(const char *what);
void *allocated(size_t bytes);  // zeroed

// devices.c
Status check_device(int device);
Status use_current_device(void);
int current_device(void);
int machine_index(int device);
bool is_forked(void);

// streams.c
typedef struct Stream Stream;
Stream *stream_of(Stream *handle);
bool is_idle(Stream *stream);
void enqueue(Stream *stream, void (*run)(void *), void *argument);
Status wait_for(Stream *stream);
Status wait_for_all(void);
void linger(void);
pthread_t start_thread(void *(*run)(void *), void *argument);
void fail_queued_work(const char *message);
const char *queued_failure(void);  // or NULL
