// Which GPUs there are, and how much memory they have.
#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Returns the GPU that an entry of CUDA_VISIBLE_DEVICES names, by its index or its UUID, or else -1.
static int named_gpu(const char *entry) {
    bool is_uuid = strncmp(entry, "GPU-", 4) == 0;
    const char *digits = is_uuid ? entry + 4 : entry;
    char *end;
    long gpu = strtol(digits, &end, is_uuid ? 16 : 10);
    return end > digits && gpu >= 0 && gpu < MOST_GPUS ? gpu : -1;
}

// A script may pick the GPUs of its author's machine, such as "4,5". So the machine is as large as it takes
// to give the process the number that it was promised. The rest follows CUDA's rules: the list ends at the
// first entry that is no GPU, and is void if it has one twice.
Gpus find_gpus(void) {
    const char *promised = getenv("LOCKSTEP_SIMULATED_GPUS");
    int wanted = promised ? atoi(promised) : 0;
    Gpus gpus = {.count = wanted < MOST_GPUS ? wanted : MOST_GPUS};
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry) {
        for (; gpus.visible_count < gpus.count; gpus.visible_count++)
            gpus.visible[gpus.visible_count] = gpus.visible_count;
        return gpus;
    }
    bool is_taken[MOST_GPUS] = {false};
    while (entry) {
        int gpu = named_gpu(entry);
        if (gpu < 0 || (gpu >= gpus.count && gpus.visible_count >= wanted)) break;
        if (is_taken[gpu]) {
            gpus.visible_count = 0;
            break;
        }
        is_taken[gpu] = true;
        if (gpu >= gpus.count) gpus.count = gpu + 1;
        gpus.visible[gpus.visible_count++] = gpu;
        entry = strchr(entry, ',');
        if (entry) entry++;
    }
    return gpus;
}

// The first group of a UUID's digits is the GPU's index.
void uuid_bytes(int gpu, unsigned char uuid[16]) {
    memset(uuid, 0x51, 16);
    memset(uuid, 0, 3);
    uuid[3] = gpu;
}

void uuid_text(int gpu, char text[UUID_TEXT_BYTES]) {
    snprintf(text, UUID_TEXT_BYTES, "GPU-%08x-5151-5151-5151-515151515151", gpu);
}

// Returns the number on the first line of a file that fits `format`, or else `otherwise`.
static size_t number_in(const char *path, const char *format, size_t otherwise) {
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    char line[256];
    size_t number = otherwise;
    while (fgets(line, sizeof line, file) && sscanf(line, format, &number) != 1) continue;
    fclose(file);
    return number;
}

// Each GPU reports all that the host or its container has. So a script that chooses its batch by the memory
// chooses alike on any number of GPUs.
size_t total_memory(void) {
    size_t installed = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    size_t allowed = number_in("/sys/fs/cgroup/memory.max", "%zu", installed);
    return allowed < installed ? allowed : installed;
}

size_t free_memory(void) {
    size_t total = total_memory();
    size_t available = 1024 * number_in("/proc/meminfo", "MemAvailable: %zu", total / 1024);
    return available < total ? available : total;
}
