// How a kernel shares its work among torch's threads, and the scratch memory of each.
#pragma once

#include <vector>

#include "kernels.h"
#include "vector.h"

namespace npugraph {

// Work is counted in operations on vectors. This much takes about 5 microseconds, and less is not
// worth waking a thread for.
constexpr Index kWorkPerThread = 1 << 15;

// Calls `body(begin, end)` on parts of `count` tasks, which together are `work`. No result may
// depend on how they are parted, so that none depends on the number of threads.
template <typename Body>
INLINE void in_parallel(Index count, Index work, const Body& body) {
  auto call = [](Index begin, Index end, void* body) { (*(const Body*)body)(begin, end); };
  if (count < 2 || work < 2 * kWorkPerThread) return call(0, count, (void*)&body);
  parallel_for(count, std::max<Index>(1, count / (work / kWorkPerThread)), call, (void*)&body);
}

// Those that can be in use at once.
enum class Scratch { kPanel, kPatches, kTaps, kScales, kScores };

// Aligned, and this thread's until it asks for the same kind again.
template <Scratch Kind, typename T = float>
T* scratch(Index count) {
  static thread_local std::vector<Vec> memory;
  const size_t vectors = divide_up(count * sizeof(T), sizeof(Vec));
  if (memory.size() < vectors) memory = std::vector<Vec>(vectors);
  return reinterpret_cast<T*>(memory.data());
}

}  // namespace npugraph
