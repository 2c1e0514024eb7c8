// Cuts buffers into tensors, at a quarter of the cost of doing so from Python.
#include <vector>

#include "kernel.h"

namespace {

// `table` holds, for each tensor: the index of its buffer, its offset there, its rank, its sizes and its strides.
// The tensors are no views in autograd's sense: each has a version counter of its own. Any device will do.
std::vector<Tensor> carve(std::vector<Tensor> buffers, Tensor table) {
  std::vector<Tensor> tensors;
  const int64_t* row = values<int64_t>(table);
  for (const int64_t* end = row + table.numel(); row < end; row += 3 + 2 * row[2]) {
    STD_TORCH_CHECK(end - row >= 3 && row[2] >= 0 && end - row >= 3 + 2 * row[2], "the table is cut short");
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(buffers.at(row[0]).get(), row[2], row + 3, row + 3 + row[2], row[1], &handle));
    tensors.emplace_back(handle);
  }
  return tensors;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) { m.def("carve(Tensor[] buffers, Tensor table) -> Tensor[]"); }
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CompositeExplicitAutograd, m) { m.impl("carve", TORCH_BOX(&carve)); }
