// From run-time sizes to one of the built kernels.
#pragma once

#include <algorithm>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/attention/portable/portable.h"
#include "kernels/attention/portable/traits.cuh"

namespace tileformer::portable {

// Calls `body(traits, element)` for the smallest built head size that holds the problem's.
template <Pass kPass, size_t kIndex = 0, class Body>
void with_traits(const AttentionParams& p, Body body) {
  if constexpr (kIndex == kHeadSizes.size()) {
    require(false, "tiled attention serves head sizes up to 256");
  } else if (std::max(p.head_size, p.value_size) > kHeadSizes[kIndex]) {
    with_traits<kPass, kIndex + 1>(p, body);
  } else {
    with_half_type(p.dtype,
                   [&](auto element) { body(Traits<kPass, kHeadSizes[kIndex]>{}, element); });
  }
}

template <class Traits, class Params>
void launch(void (*kernel)(Params), const char* name, int64_t blocks, const Params& params,
            cudaStream_t stream) {
  constexpr int kBytes = sizeof(typename Traits::template Storage<uint16_t>);
  launch_kernel(name, kernel, {grid_size(blocks), kThreads, kBytes}, stream, params);
}

}  // namespace tileformer::portable
