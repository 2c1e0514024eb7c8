// Reads windows of tokens from files and widens them to int64.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <vector>

#include "kernel.h"

namespace {

// Small enough to stay in the first-level cache between the read and the widening.
constexpr int64_t kChunkBytes = 16384;
// The least work for a thread, and what a system call costs, both in tokens.
constexpr int64_t kGrainTokens = 1 << 17, kTokensPerRead = 1024;
constexpr int64_t kCutShort = -1;

template <typename T>
VECTORISED void widen(const void* from, int64_t* __restrict to, int64_t count) {
  const T* __restrict tokens = static_cast<const T*>(from);
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<int64_t>(tokens[i]);
}

using Widen = void (*)(const void*, int64_t*, int64_t);

Widen widener(int64_t width, bool is_signed) {
  switch (width) {
    case 1: return is_signed ? widen<int8_t> : widen<uint8_t>;
    case 2: return is_signed ? widen<int16_t> : widen<uint16_t>;
    case 4: return is_signed ? widen<int32_t> : widen<uint32_t>;
    case 8: return widen<int64_t>;
  }
  STD_TORCH_CHECK(false, "unknown token width ", width);
}

// pread, not mmap: a file that shrinks is then an error and no bus error, and no page stays in this process.
int64_t read_whole(int fd, char* to, int64_t size, int64_t offset) {
  while (size > 0) {
    const ssize_t got = pread(fd, to, size, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return got == 0 ? kCutShort : errno;
    to += got, size -= got, offset += got;
  }
  return 0;
}

// Fills the rows of `outs`, end to end; row i comes from the descriptor and byte offset in row i of `places`.
// Returns 0, or for a row that failed (row + 1) << 32 | errno, with errno 0 if the file ended.
int64_t read_windows(std::vector<Tensor> outs, Tensor places, int64_t length, int64_t width, bool is_signed) {
  std::vector<int64_t*> rows;
  for (const Tensor& out : outs) {
    int64_t* tokens = values<int64_t>(out);
    for (int64_t i = 0, count = out.numel() / length; i < count; ++i) rows.push_back(tokens + i * length);
  }
  const auto count = static_cast<int64_t>(rows.size());
  STD_TORCH_CHECK(places.numel() == 2 * count, "expected a descriptor and an offset for each row");
  const int64_t* place = values<int64_t>(places);
  const Widen convert = widener(width, is_signed);
  std::atomic<int64_t> status = 0;
  torch::stable::parallel_for(0, count, kGrainTokens / (length + kTokensPerRead) + 1, [&](int64_t begin, int64_t end) {
    alignas(64) char chunk[kChunkBytes];
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t done = 0, step = kChunkBytes / width; done < length; done += step) {
        const int64_t tokens = std::min(length - done, step);
        const int64_t error = read_whole(place[2 * row], chunk, tokens * width, place[2 * row + 1] + done * width);
        if (error != 0) {
          status = (row + 1) << 32 | (error == kCutShort ? 0 : error);
          return;
        }
        convert(chunk, rows[row] + done, tokens);
      }
    }
  });
  return status;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) {
  m.def("read_windows(Tensor(a!)[] outs, Tensor places, int length, int width, bool is_signed) -> int");
}
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) { m.impl("read_windows", TORCH_BOX(&read_windows)); }
