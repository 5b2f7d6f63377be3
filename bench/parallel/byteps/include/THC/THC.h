// A stand-in for a header that torch has dropped. BytePS only names these types.
#pragma once

#include <c10/cuda/CUDAException.h>

struct THCudaByteTensor;
struct THCudaIntTensor;
struct THCudaLongTensor;
struct THCudaTensor;
struct THCudaDoubleTensor;

#define THCudaCheck C10_CUDA_CHECK
