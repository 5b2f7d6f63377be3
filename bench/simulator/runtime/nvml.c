// As much of NVML as it takes to count and name the GPUs. torch counts them through it, since that does not
// start CUDA. It sees the whole machine, whatever CUDA_VISIBLE_DEVICES says.
#include "machine.h"

#include <stdio.h>
#include <string.h>

typedef enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 } Result;
typedef uintptr_t Handle;  // a GPU's index plus 1, so that none is null

EXPORT Result nvmlInit(void) { return SUCCESS; }
EXPORT Result nvmlInit_v2(void) { return SUCCESS; }
EXPORT Result nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
EXPORT Result nvmlShutdown(void) { return SUCCESS; }

EXPORT const char *nvmlErrorString(Result result) {
    return result == NOT_SUPPORTED ? "The simulated GPUs cannot run this call of NVML's" : "No such GPU";
}

EXPORT Result nvmlSystemGetDriverVersion(char *text, unsigned bytes) {
    snprintf(text, bytes, DRIVER_VERSION);
    return SUCCESS;
}

EXPORT Result nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = CUDA_VERSION;
    return SUCCESS;
}

EXPORT Result nvmlDeviceGetCount_v2(unsigned *count) {
    *count = find_gpus().count;
    return SUCCESS;
}

EXPORT Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    *handle = index + 1;
    return index < (unsigned)find_gpus().count ? SUCCESS : INVALID_ARGUMENT;
}

EXPORT Result nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    unsigned index;
    return sscanf(uuid, "GPU-%x", &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, handle) : NOT_FOUND;
}

EXPORT Result nvmlDeviceGetHandleByPciBusId_v2(const char *bus, Handle *handle) {
    unsigned index;
    return sscanf(bus, "%*x:%x", &index) == 1 ? nvmlDeviceGetHandleByIndex_v2(index, handle) : NOT_FOUND;
}

EXPORT Result nvmlDeviceGetIndex(Handle handle, unsigned *index) {
    *index = handle - 1;
    return SUCCESS;
}

EXPORT Result nvmlDeviceGetName(Handle handle, char *text, unsigned bytes) {
    snprintf(text, bytes, GPU_NAME);
    return SUCCESS;
}

EXPORT Result nvmlDeviceGetUUID(Handle handle, char *text, unsigned bytes) {
    if (bytes < UUID_TEXT_BYTES) return INVALID_ARGUMENT;
    uuid_text(handle - 1, text);
    return SUCCESS;
}

EXPORT Result nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    *major = CAPABILITY_MAJOR;
    *minor = CAPABILITY_MINOR;
    return SUCCESS;
}

typedef struct {
    uint64_t total, free, used;
} Memory;

EXPORT Result nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    size_t total = total_memory(), available = free_memory();
    *memory = (Memory){total, available, total - available};
    return SUCCESS;
}

// Scripts log these readings, and fail if there is none. A simulated GPU is always idle, cold and unused.
#define READS_ZERO(function, ...)                \
    EXPORT Result function(Handle handle, __VA_ARGS__) { \
        *reading = 0;                            \
        return SUCCESS;                          \
    }
READS_ZERO(nvmlDeviceGetUtilizationRates, uint64_t *reading)  // two percentages
READS_ZERO(nvmlDeviceGetPowerUsage, unsigned *reading)
READS_ZERO(nvmlDeviceGetTemperature, int sensor, unsigned *reading)
READS_ZERO(nvmlDeviceGetClockInfo, int clock, unsigned *reading)
READS_ZERO(nvmlDeviceGetComputeRunningProcesses, unsigned *reading)
READS_ZERO(nvmlDeviceGetComputeRunningProcesses_v3, unsigned *reading)

// torch insists on finding these, and can do without their answers.
EXPORT Result nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
EXPORT Result nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
EXPORT Result nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }  // torch has preset "no fabric"
