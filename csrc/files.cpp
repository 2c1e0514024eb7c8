// Reads many small files in two calls. From Python each file would give up and retake the GIL five times.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "kernel.h"

namespace {

// Sets each size to the file's, or to -errno.
void file_sizes(Tensor sizes, Tensor paths) {
  STD_TORCH_CHECK(sizes.numel() == paths.numel(), "expected a size for each path");
  int64_t* size = values<int64_t>(sizes);
  const char** path = values<const char*>(paths);
  struct stat status;
  for (int64_t i = 0, n = sizes.numel(); i < n; ++i) size[i] = stat(path[i], &status) ? -errno : status.st_size;
}

int64_t read_file(const char* path, char* to, int64_t size) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return -errno;
  int64_t done = 0;
  while (0 <= done && done < size) {
    const ssize_t got = read(fd, to + done, size - done);
    if (got == 0) break;
    if (got > 0 || errno != EINTR) done = got > 0 ? done + got : -errno;
  }
  close(fd);
  return done;
}

// Reads each file that has a positive size to its address, and sets the size to what was read, or to -errno.
void read_files(Tensor sizes, Tensor paths, Tensor addresses) {
  STD_TORCH_CHECK(sizes.numel() == paths.numel() && sizes.numel() == addresses.numel(), "sizes differ");
  int64_t* size = values<int64_t>(sizes);
  const char** path = values<const char*>(paths);
  char** address = values<char*>(addresses);
  for (int64_t i = 0, n = sizes.numel(); i < n; ++i) {
    if (size[i] > 0) size[i] = read_file(path[i], address[i], size[i]);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) {
  m.def("file_sizes(Tensor(a!) sizes, Tensor paths) -> ()");
  m.def("read_files(Tensor(a!) sizes, Tensor paths, Tensor addresses) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) {
  m.impl("file_sizes", TORCH_BOX(&file_sizes));
  m.impl("read_files", TORCH_BOX(&read_files));
}
