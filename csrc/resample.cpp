// The CPU's image kernel: filters down the columns, which vectorises, and then along each row.
#include "resample.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernel.h"

namespace {

using Floats = float __attribute__((vector_size(16)));

#define INLINED inline __attribute__((always_inline))

// Each output pixel's weights, padded with zeros to one number of taps that stays inside the source.
struct Filter {
  int taps = 1;
  std::vector<int> first;
  std::vector<float> weights;

  INLINED Filter(const Axis& axis, bool cubic) : first(axis.count) {
    for (int i = 0; i < axis.count; ++i) taps = std::max(taps, Taps(axis, i, cubic).count);
    weights.resize(static_cast<size_t>(taps) * axis.count);
    for (int i = 0; i < axis.count; ++i) {
      const Taps own(axis, i, cubic);
      first[i] = std::min(own.first, axis.size - taps);
      float *weight = &weights[static_cast<size_t>(i) * taps + own.first - first[i]], total = 0;
      for (int t = 0; t < own.count; ++t) total += weight[t] = own.weight(t);
      for (int t = 0; t < own.count; ++t) weight[t] /= total;
    }
  }
};

template <int kRows, bool kAdd>
INLINED void blend(const uint8_t* __restrict from, int64_t pitch, const float* weights, float* __restrict to, int n) {
  float weight[kRows];
  std::copy_n(weights, kRows, weight);
  for (int i = 0; i < n; ++i) {
    float sum = kAdd ? to[i] + weight[0] * from[i] : weight[0] * from[i];
    for (int t = 1; t < kRows; ++t) sum += weight[t] * from[t * pitch + i];
    to[i] = sum;
  }
}

INLINED void down(const Job& job, const Filter& filter, int y, float* row) {
  const uint8_t* from = job.source + filter.first[y] * job.pitch;
  const float* weights = &filter.weights[static_cast<size_t>(y) * filter.taps];
  const int n = 3 * job.x.size, head = (filter.taps - 1) % 3 + 1;
  if (head == 1) blend<1, false>(from, job.pitch, weights, row, n);
  if (head == 2) blend<2, false>(from, job.pitch, weights, row, n);
  if (head == 3) blend<3, false>(from, job.pitch, weights, row, n);
  for (int t = head; t < filter.taps; t += 3) blend<3, true>(from + t * job.pitch, job.pitch, weights + t, row, n);
}

// A pixel is one vector, whose fourth value is its neighbour's and is ignored. kTaps is 0 for any number.
template <int kTaps>
INLINED void across(const float* __restrict row, const Filter& filter, float* __restrict to) {
  const int taps = kTaps ? kTaps : filter.taps;
  const float* weight = filter.weights.data();
  for (const int first : filter.first) {
    Floats sum = {.5f, .5f, .5f, .5f}, pixel;
    for (int t = 0; t < taps; ++t) {
      std::memcpy(&pixel, row + 3 * (first + t), sizeof pixel);
      sum += *weight++ * pixel;
    }
    std::memcpy(to, &sum, sizeof sum);
    to += 4;
  }
}

template <typename T>
VECTORISED void resample_job(const Job job, const T* __restrict table, bool cubic) {
  const Filter rows(job.y, cubic), columns(job.x, cubic);
  const int width = job.x.count;
  std::vector<float> blended(3 * static_cast<size_t>(job.x.size) + 1), filtered(4 * static_cast<size_t>(width));
  std::vector<int> rounded(filtered.size());
  float *row = blended.data(), *__restrict sums = filtered.data();
  int* __restrict levels = rounded.data();
  for (int y = 0; y < job.y.count; ++y) {
    down(job, rows, y, row);
    switch (columns.taps) {
      case 1: across<1>(row, columns, sums); break;
      case 2: across<2>(row, columns, sums); break;
      case 3: across<3>(row, columns, sums); break;
      case 4: across<4>(row, columns, sums); break;
      case 5: across<5>(row, columns, sums); break;
      default: across<0>(row, columns, sums);
    }
    for (int i = 0; i < 4 * width; ++i) levels[i] = std::min(std::max(static_cast<int>(sums[i]), 0), 255);
    T* out = static_cast<T*>(job.out) + y * job.y.stride;
    for (int x = 0; x < width; ++x, out += job.x.stride) {
      store_pixel(out, job.plane, table, levels[4 * x], levels[4 * x + 1], levels[4 * x + 2]);
    }
  }
}

void resample(Tensor jobs, Tensor table, bool cubic) {
  STD_TORCH_CHECK(jobs.numel() % sizeof(Job) == 0 && table.numel() == 3 * 256, "expected whole jobs and a table");
  const Job* job = reinterpret_cast<const Job*>(values<uint8_t>(jobs));
  for (const Job* end = job + jobs.numel() / sizeof(Job); job < end; ++job) {
    switch (table.element_size()) {
      case 1: resample_job(*job, values<uint8_t>(table), cubic); break;
      case 2: resample_job(*job, values<uint16_t>(table), cubic); break;
      default: resample_job(*job, values<uint32_t>(table), cubic);
    }
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) { m.def("resample(Tensor jobs, Tensor table, bool cubic) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) { m.impl("resample", TORCH_BOX(&resample)); }
