// The store that the C++ and the CUDA poc kernels share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__
#else
#define ANYWHERE
#endif

// The order of torch_poc.native.poc.DTYPES. A small positive integer has the same bytes signed and unsigned.
enum MarkType : int { kInt16, kInt32, kInt64, kHalf, kFloat, kDouble, kMarkTypes };

// The IEEE half that equals `value`, for 512 <= value < 1024.
ANYWHERE constexpr uint16_t half_bits(int value) {
  return static_cast<uint16_t>((15 + 9) << 10 | (value - 512) << 1);
}

ANYWHERE inline void store_mark(void* first, int type, int mark) {
  switch (type) {
    case kInt16: *static_cast<int16_t*>(first) = static_cast<int16_t>(mark); break;
    case kInt32: *static_cast<int32_t*>(first) = mark; break;
    case kInt64: *static_cast<int64_t*>(first) = mark; break;
    case kHalf: *static_cast<uint16_t*>(first) = half_bits(mark); break;
    case kFloat: *static_cast<float*>(first) = static_cast<float>(mark); break;
    case kDouble: *static_cast<double*>(first) = mark; break;
  }
}
