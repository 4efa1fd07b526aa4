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
  require(size <= kHeadSizes.back(), "Hopper attention serves head sizes up to 256");
  return *std::lower_bound(kHeadSizes.begin(), kHeadSizes.end(), size);
}

// Calls `body(size, element)` for the smallest built head size that holds the problem's.
template <size_t kIndex = 0, class Body>
void with_head_size(const AttentionParams& p, Body body) {
  if constexpr (kIndex < kHeadSizes.size()) {
    if (built_head_size(p) != kHeadSizes[kIndex]) return with_head_size<kIndex + 1>(p, body);
    with_half_type(p.dtype, [&](auto element) {
      body(std::integral_constant<int, kHeadSizes[kIndex]>{}, element);
    });
  }
}

// Whether the blocks gain by taking their items from a counter: see WorkOrder.
inline bool is_uneven(const AttentionParams& p, int key_tile, int64_t items) {
  const bool varies =
      p.masking.band.is_bounded() || p.masking.has_masks() || p.queries.starts || p.keys.starts;
  return varies && p.keys.length > key_tile && items > multiprocessor_count();
}

// `counter` is null, or scratch.
inline WorkOrder order_work(int64_t heads, int tiles, void* counter, int64_t bytes_a_head,
                            cudaStream_t stream) {
  grid_size(2 * heads * tiles);  // indices run a little past the last item
  if (counter) check_cuda(cudaMemsetAsync(counter, 0, sizeof(int), stream), "cudaMemsetAsync");
  return WorkOrder::of(heads, tiles, multiprocessor_count(), static_cast<int*>(counter),
                       bytes_a_head);
}

}  // namespace tileformer::hopper
