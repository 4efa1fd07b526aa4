// From run-time sizes to one of the built kernels, and how a block finds its shared memory.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/launch.cuh"
#include "common/warp.cuh"
#include "kernels/attention/portable/float32/float32.h"
#include "kernels/attention/portable/float32/traits.cuh"

namespace tileformer::portable::float32 {

static_assert(kForwardShapes.back().head_size == kLargestHead &&
              kBackwardShapes.back().head_size == kLargestHead);
static_assert(sizeof(RowStatistics) == sizeof(SoftmaxStatistics));

// Calls `body(index)` for the first shape that fits, where a block owns part of `length` rows.
template <const auto& kShapes, size_t kIndex = 0, class Body>
void with_shape(const AttentionParams& p, int length, Body body) {
  if constexpr (kIndex == kShapes.size()) {
    require(false, "tiled float32 attention serves head sizes up to 128");
  } else if (std::max(p.head_size, p.value_size) > kShapes[kIndex].head_size ||
             length > kShapes[kIndex].longest) {
    with_shape<kShapes, kIndex + 1>(p, length, body);
  } else {
    body(std::integral_constant<size_t, kIndex>{});
  }
}

inline bool rows_are_aligned(const AttentionParams& p, std::initializer_list<HeadTensor> others) {
  const auto aligned = [](const HeadTensor& t) {
    return vector_aligned(t.data) &&
           (t.batch_stride | t.head_stride | t.row_stride) % kVectorFloats == 0;
  };
  return (p.head_size | p.value_size) % kVectorFloats == 0 && aligned(p.query) && aligned(p.key) &&
         aligned(p.value) && aligned(p.out) && std::all_of(others.begin(), others.end(), aligned);
}

template <class Traits, class... Params>
void launch(void (*kernel)(Params...), const char* name, int64_t blocks, int warps,
            cudaStream_t stream, const Params&... params) {
  constexpr int kMostBytes = shared_bytes<Traits>(Traits::kShape.most_warps);
  static_assert(kMostBytes <= kSharedMemoryLimit);
  allow_shared_bytes(name, reinterpret_cast<const void*>(kernel), kMostBytes);
  const LaunchShape shape{grid_size(blocks), dim3(warps * kWarpSize), shared_bytes<Traits>(warps)};
  launch_kernel(name, kernel, shape, stream, params...);
}

template <class Traits>
__device__ __forceinline__ typename Traits::BlockStorage& block_storage() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<typename Traits::BlockStorage*>(bytes);
}

template <class Traits>
__device__ __forceinline__ typename Traits::WarpStorage& warp_storage(int warp) {
  return reinterpret_cast<typename Traits::WarpStorage*>(&block_storage<Traits>() + 1)[warp];
}

__device__ __forceinline__ int warp_count() { return blockDim.x / kWarpSize; }

// A barrier. The vote serves as warp_index's shuffle does.
__device__ __forceinline__ bool any_in_block(bool own) {
  return __any_sync(kWholeWarp, __syncthreads_or(own));
}

}  // namespace tileformer::portable::float32
