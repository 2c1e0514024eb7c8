// The arithmetic that the C++ and the CUDA image kernels share: crop, antialiased resize, flip, normalisation, layout.
#pragma once

#include <cmath>
#include <cstdint>

#include "mark.h"

// One axis of a job, as the source is stored. These two structs are AXIS and JOB of torch_poc.native.images.
struct Axis {
  float origin;    // Where in the source the first output pixel's outer edge lies.
  float step;      // Source pixels for each output pixel; negative for a mirror image.
  int32_t size;    // Source pixels that may be read.
  int32_t count;   // Output pixels.
  int64_t stride;  // Values between neighbouring output pixels.
};

struct Job {
  const uint8_t* source;  // Interleaved RGB.
  int64_t pitch;          // Bytes between its rows.
  void* out;
  int64_t plane;  // Values between the output's channels.
  Axis y, x;
};

// The source pixels that make one output pixel, with Pillow's triangle or cubic filter.
struct Taps {
  int first, count;
  float offset, spacing;
  bool cubic;

  ANYWHERE Taps(const Axis& axis, int i, bool cubic) : cubic(cubic) {
    const float width = fmaxf(fabsf(axis.step), 1.f), reach = cubic ? 2 * width : width;
    const float centre = axis.origin + (i + .5f) * axis.step;
    first = clamp(static_cast<int>(floorf(centre - reach + .5f)), 0, axis.size - 1);
    count = clamp(static_cast<int>(ceilf(centre + reach - .5f)), first + 1, axis.size) - first;
    spacing = 1 / width;
    offset = first + .5f - centre;
  }

  // Not yet divided by the sum of all of them.
  ANYWHERE float weight(int tap) const {
    const float d = fabsf((offset + tap) * spacing);
    if (!cubic) return d < 1 ? 1 - d : 0;
    return d < 1 ? (1.5f * d - 2.5f) * d * d + 1 : d < 2 ? ((2.5f - .5f * d) * d - 4) * d + 2 : 0;
  }

  ANYWHERE static int clamp(int value, int low, int high) { return value < low ? low : value > high ? high : value; }
};

// A pixel is rounded to a level from 0 to 255, and `table` has each channel's output value for each level. So
// normalisation and conversion are one look-up, and are exact for any dtype of T's width.
template <typename T>
ANYWHERE void store_pixel(T* out, int64_t plane, const T* table, int red, int green, int blue) {
  out[0] = table[red], out[plane] = table[256 + green], out[2 * plane] = table[512 + blue];
}

// One output pixel on its own, as a GPU thread computes it.
template <typename T>
ANYWHERE void resample_pixel(const Job& job, int y, int x, const T* table, bool cubic) {
  const Taps down(job.y, y, cubic), across(job.x, x, cubic);
  float red = 0, green = 0, blue = 0, total = 0;
  for (int i = 0; i < down.count; ++i) {
    const uint8_t* pixel = job.source + (down.first + i) * job.pitch + 3 * across.first;
    const float row_weight = down.weight(i);
    for (int j = 0; j < across.count; ++j, pixel += 3) {
      const float weight = row_weight * across.weight(j);
      red += weight * pixel[0], green += weight * pixel[1], blue += weight * pixel[2], total += weight;
    }
  }
  const auto level = [total](float sum) { return Taps::clamp(static_cast<int>(sum / total + .5f), 0, 255); };
  T* out = static_cast<T*>(job.out) + y * job.y.stride + x * job.x.stride;
  store_pixel(out, job.plane, table, level(red), level(green), level(blue));
}
