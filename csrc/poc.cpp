// The CPU half of Dataset.poc, and the smallest example of a kernel.
#include "kernel.h"
#include "mark.h"

namespace {

void poc(Tensor tensor, int64_t type) {
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.numel() > 0, "expected a host tensor with a value");
  STD_TORCH_CHECK(0 <= type && type < kMarkTypes, "unknown type ", type);
  store_mark(tensor.data_ptr(), static_cast<int>(type), 666);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) { m.def("poc(Tensor(a!) tensor, int type) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) { m.impl("poc", TORCH_BOX(&poc)); }
