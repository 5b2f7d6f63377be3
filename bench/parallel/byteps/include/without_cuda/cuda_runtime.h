// A stand-in for the part of CUDA's runtime that BytePS calls. The "device" is host memory,
// so a copy is a memcpy and every stream and event is already done.
#pragma once

#include <cstddef>
#include <cstring>

enum cudaError_t { cudaSuccess, cudaErrorCudartUnloading };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum {
  cudaEventBlockingSync,
  cudaEventDisableTiming,
  cudaHostRegisterDefault,
  cudaHostRegisterMapped,
  cudaStreamNonBlocking,
};
using cudaEvent_t = struct CUevent_st*;
using cudaStream_t = struct CUstream_st*;

#define LOCKSTEP_DOES_NOTHING(name) \
  template <class... Args>          \
  cudaError_t name(Args...) {       \
    return cudaSuccess;             \
  }
LOCKSTEP_DOES_NOTHING(cudaEventDestroy)
LOCKSTEP_DOES_NOTHING(cudaEventRecord)
LOCKSTEP_DOES_NOTHING(cudaEventSynchronize)
LOCKSTEP_DOES_NOTHING(cudaHostRegister)
LOCKSTEP_DOES_NOTHING(cudaHostUnregister)
LOCKSTEP_DOES_NOTHING(cudaSetDevice)
LOCKSTEP_DOES_NOTHING(cudaStreamDestroy)
LOCKSTEP_DOES_NOTHING(cudaStreamSynchronize)
#undef LOCKSTEP_DOES_NOTHING

template <class T>
cudaError_t lockstepGive(T* result, T value) {
  *result = value;
  return cudaSuccess;
}

inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return lockstepGive(event, {}); }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return lockstepGive(stream, {}); }
inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return lockstepGive(stream, {});
}
inline cudaError_t cudaDeviceGetStreamPriorityRange(int*, int* greatest) { return lockstepGive(greatest, 0); }
inline cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  return lockstepGive(device, host);
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

inline const char* cudaGetErrorString(cudaError_t) { return "this BytePS was built without CUDA"; }
