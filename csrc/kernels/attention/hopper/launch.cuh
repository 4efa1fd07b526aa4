// What the forward's and the backward's launchers share.
#pragma once

#include <algorithm>

#include "common/dispatch.cuh"
#include "kernels/attention/hopper/head_map.cuh"
#include "kernels/attention/hopper/hopper.h"
#include "kernels/attention/hopper/traits.cuh"
#include "kernels/attention/hopper/work_order.h"
#include "kernels/attention/scheduler.cuh"

namespace tileformer::hopper {

inline int built_head_size(const AttentionParams& p) {
  const int size = std::max(p.head_size, p.value_size);
  require(size <= kLargestHead, "Hopper attention serves head sizes up to 128");
  return *std::lower_bound(kHeadSizes.begin(), kHeadSizes.end(), size);
}

// Calls `body(traits, element)` for the smallest built head size that holds the problem's.
template <template <int> class Traits, size_t kIndex = 0, class Body>
void with_traits(const AttentionParams& p, Body body) {
  if constexpr (kIndex < kHeadSizes.size()) {
    if (built_head_size(p) != kHeadSizes[kIndex]) return with_traits<Traits, kIndex + 1>(p, body);
    with_half_type(p.dtype, [&](auto element) { body(Traits<kHeadSizes[kIndex]>{}, element); });
  }
}

// Whether the blocks take their items from a counter: see WorkOrder.
inline bool needs_counter(const AttentionParams& p, int64_t items) {
  const bool uneven =
      p.masking.causal || p.masking.has_masks() || p.queries.starts || p.keys.starts;
  return uneven && p.keys.length > kKeyTile && items > multiprocessor_count();
}

inline WorkOrder order_work(const AttentionParams& p, int64_t heads, int tiles, void* scratch,
                            int64_t bytes_a_head, cudaStream_t stream) {
  grid_size(2 * heads * tiles);  // indices run a little past the last item
  int* counter = needs_counter(p, heads * tiles) ? static_cast<int*>(scratch) : nullptr;
  if (counter) check_cuda(cudaMemsetAsync(counter, 0, sizeof(int), stream), "cudaMemsetAsync");
  return WorkOrder::of(heads, tiles, multiprocessor_count(), counter, bytes_a_head);
}

}  // namespace tileformer::hopper
