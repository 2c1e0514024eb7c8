// Makes many calls to a C library in one go. Through ctypes each would hold the GIL for microseconds.
#include "kernel.h"

namespace {

constexpr int64_t kColumns = 6;

// Each row holds a function and five arguments, which are integers or pointers. They travel in registers, so a
// function may take fewer. Its int result replaces it.
void call_rows(Tensor rows) {
  using Function = int (*)(int64_t, int64_t, int64_t, int64_t, int64_t);
  int64_t* row = values<int64_t>(rows);
  for (int64_t i = rows.numel() / kColumns; i > 0; --i, row += kColumns) {
    row[0] = reinterpret_cast<Function>(row[0])(row[1], row[2], row[3], row[4], row[5]);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) { m.def("call_rows(Tensor(a!) rows) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) { m.impl("call_rows", TORCH_BOX(&call_rows)); }
