// Kernels on raw memory. They know nothing of torch.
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

// The loop provides this: it calls `body` on ranges of about `grain` or more, on torch's threads.
void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* context);

}  // namespace npugraph
