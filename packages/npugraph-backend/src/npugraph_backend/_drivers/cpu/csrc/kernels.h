// Kernels for small tensors, on raw memory. They know nothing of torch.
#pragma once

#include <cstdint>
#include <string>

namespace npugraph {

constexpr int kMaxOperands = 12;

// `p` has the operands' addresses, results first; null stands for an absent one. `n` has sizes and
// strides, in elements, and `f` has scalars. kernels.py writes them in the order they are read.
using Kernel = void (*)(char* const* p, const int64_t* n, const float* f);

// Null if there is none of that name.
Kernel find_kernel(const std::string& name);

}  // namespace npugraph
