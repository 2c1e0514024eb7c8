// The GPU's image kernel: one launch crops, resizes, flips, normalises and lays out a whole batch.
#include <cuda_runtime.h>

#include <algorithm>

#include "../resample.h"

namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 65535;

template <typename T>
__global__ void resample_kernel(const Job* __restrict__ jobs, const T* __restrict__ table, bool cubic) {
  const Job job = jobs[blockIdx.x];
  const unsigned width = job.x.count, pixels = width * job.y.count;
  for (unsigned i = blockIdx.y * kThreads + threadIdx.x; i < pixels; i += gridDim.y * kThreads) {
    resample_pixel(job, i / width, i % width, table, cubic);
  }
}

template <typename T>
void launch(void* stream, dim3 grid, const Job* jobs, const void* table, bool cubic) {
  resample_kernel<<<grid, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(jobs, static_cast<const T*>(table), cubic);
}

}  // namespace

// `pixels` is the mean size of an output, which is under 2**31, and `width` the bytes of a value of `table`.
extern "C" int tp_resample(void* stream, const Job* jobs, int count, int pixels, void* table, int width, int cubic) {
  const dim3 grid(count, std::min<int64_t>(pixels / kThreads + 1, kMostBlocks));
  (width == 1 ? launch<uint8_t> : width == 2 ? launch<uint16_t> : launch<uint32_t>)(stream, grid, jobs, table, cubic);
  return cudaGetLastError();
}
