// How the runtime reports errors, and all that it is known not to simulate.
#include "simulator.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static __thread Status last_error;

Status failed(Status status) { return last_error = status; }

EXPORT Status cudaPeekAtLastError(void) { return last_error; }

EXPORT Status cudaGetLastError(void) {
    Status status = last_error;
    last_error = SUCCESS;
    return status;
}

EXPORT const char *cudaGetErrorString(Status status) {
    switch (status) {
        case SUCCESS: return "no error";
        case INVALID_VALUE: return "invalid argument";
        case OUT_OF_MEMORY: return "out of memory";
        case NOT_INITIALIZED: return is_forked() ? "initialization error" : GAP " this call of CUDA's";
        case NO_DEVICE: return "no CUDA-capable device is detected";
        case INVALID_DEVICE: return "invalid device ordinal";
        case NOT_READY: return "device not ready";
        case QUEUED_WORK_FAILED: return queued_failure() ? queued_failure() : "unspecified launch failure";
        default: return GAP " this call of CUDA's";  // also for the errors of the real libcudart
    }
}

EXPORT Status cuGetErrorString(Status status, const char **text) {
    *text = cudaGetErrorString(status);
    return SUCCESS;
}

void *allocated(size_t bytes) {
    void *memory = calloc(1, bytes ? bytes : 1);
    if (!memory) {
        fputs("The host has no memory left for the simulated GPUs.\n", stderr);
        abort();
    }
    return memory;
}

// Throws a std::runtime_error, which torch turns into Python's RuntimeError. A status would not do, since
// callers word it in their own way, or overlook it and go on with memory that no kernel has written.
void gap(const char *what) {
    char message[256];
    snprintf(message, sizeof message, GAP " %s.", what);
    void *library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    void (*throw_error)(const char *) = library ? dlsym(library, "_ZSt21__throw_runtime_errorPKc") : NULL;
    if (throw_error) throw_error(message);
    fprintf(stderr, "%s\n", message);
    abort();
}

#define NOT_SIMULATED(function, what) \
    EXPORT void function(void) { gap(what); }

#define KERNEL "a kernel that was compiled for a GPU"
NOT_SIMULATED(__cudaPushCallConfiguration, KERNEL)  // nvcc turns <<<...>>> into this
NOT_SIMULATED(cudaLaunchKernel, KERNEL)
NOT_SIMULATED(cudaLaunchKernelExC, KERNEL)
NOT_SIMULATED(cudaLaunchCooperativeKernel, KERNEL)
NOT_SIMULATED(cuLaunchKernel, KERNEL)
NOT_SIMULATED(cuLaunchCooperativeKernel, KERNEL)
NOT_SIMULATED(cuModuleLoad, KERNEL)
NOT_SIMULATED(cuModuleLoadData, KERNEL)
NOT_SIMULATED(cuModuleLoadDataEx, KERNEL)

NOT_SIMULATED(cudaStreamBeginCapture, "CUDA graphs")
NOT_SIMULATED(cudaIpcGetMemHandle, "the sharing of a GPU's tensor between processes")
NOT_SIMULATED(cudaDeviceGetDefaultMemPool, "the allocator cudaMallocAsync")

NOT_SIMULATED(cublasCreate_v2, "a call of cuBLAS")
NOT_SIMULATED(cudnnCreate, "a call of cuDNN")
NOT_SIMULATED(cufftCreate, "a call of cuFFT")
NOT_SIMULATED(cusolverDnCreate, "a call of cuSOLVER")
NOT_SIMULATED(cusparseCreate, "a call of cuSPARSE")

// The real NCCL would take our communicators for its own.
#define RESIZING "a communicator that shrinks, grows or pauses"
NOT_SIMULATED(ncclCommShrink, RESIZING)
NOT_SIMULATED(ncclCommGrow, RESIZING)
NOT_SIMULATED(ncclCommGetUniqueId, RESIZING)
NOT_SIMULATED(ncclCommRevoke, RESIZING)
NOT_SIMULATED(ncclCommSuspend, RESIZING)
NOT_SIMULATED(ncclCommResume, RESIZING)
NOT_SIMULATED(ncclCommMemStats, "NCCL's statistics")
NOT_SIMULATED(ncclGroupSimulateEnd, "NCCL's estimates of time")
NOT_SIMULATED(ncclCommWindowRegister, "NCCL's symmetric memory")
NOT_SIMULATED(ncclDevCommCreate, "NCCL's symmetric memory")
