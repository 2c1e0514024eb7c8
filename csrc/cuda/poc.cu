// The GPU half of Dataset.poc. Entry points take raw pointers and a stream, and return a cudaError_t.
#include <cuda_runtime.h>

#include "../mark.h"

namespace {

__global__ void poc_kernel(void* first, int type) { store_mark(first, type, 777); }

}  // namespace

extern "C" int tp_poc(void* stream, void* first, int type) {
  poc_kernel<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(first, type);
  return cudaGetLastError();
}

extern "C" const char* tp_error_text(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
