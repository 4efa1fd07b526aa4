// From a warp's part of a weight gradient straight to global memory, in whole sectors.
#pragma once

#include "common/hopper/group_mma.cuh"
#include "common/pack.cuh"
#include "kernels/fp8/hopper/weight_gradients.h"

namespace tileformer::hopper {

template <class T, int kColumns>
__device__ __forceinline__ void store_gradient_as(const GroupResult<kColumns>& sums,
                                                  const WeightGradient& job, int wide, int narrow) {
  const int quad = lane_index() % 4, columns = job.narrow_columns - narrow;
  wide += lane_index() / 4 * 2;  // see token_to_load
  T* const result = static_cast<T*>(job.result);
  const auto store_pair = [](T* target, float low, float high) {
    if constexpr (sizeof(T) == 4) {
      *reinterpret_cast<float2*>(target) = {low, high};
    } else {
      *reinterpret_cast<uint32_t*>(target) = pack_pair<T>(low, high);
    }
  };
  if (job.is_transposed) {
    const int64_t pitch = job.wide_columns;
    T* target = result + (narrow + 2 * quad) * pitch + wide;
#pragma unroll
    for (int j = 0; j < kColumns / 4; j += 2, target += kChunk * pitch) {
      if (4 * j >= columns) break;
      store_pair(target, sums.at[0][j], sums.at[1][j]);
      store_pair(target + pitch, sums.at[0][j + 1], sums.at[1][j + 1]);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    T* const target = result + int64_t{wide + i} * job.narrow_columns + narrow;
#pragma unroll
    for (int column = 0; column < kColumns; column += 2 * kChunk) {
      if (column >= columns) break;
      const float* four = &sums.at[i][column / 4];
      if constexpr (sizeof(T) == 4) {
        store_pair(target + column + 2 * quad, four[0], four[1]);
        store_pair(target + column + kChunk + 2 * quad, four[2], four[3]);
      } else {  // neighbours trade a pair, so that the quad covers both chunks at once
        const bool is_odd = quad % 2 == 1;
        const uint32_t first = pack_pair<T>(four[0], four[1]),
                       second = pack_pair<T>(four[2], four[3]);
        const uint32_t received = __shfl_xor_sync(kWholeWarp, is_odd ? first : second, 1);
        *reinterpret_cast<uint2*>(target + column + is_odd * kChunk + quad / 2 * 4) =
            is_odd ? uint2{received, second} : uint2{first, received};
      }
    }
  }
}

// `wide` and `narrow` are the warp's first columns of the two operands.
template <int kColumns>
__device__ __forceinline__ void store_gradient(const GroupResult<kColumns>& sums,
                                               const WeightGradient& job, int wide, int narrow) {
  if (wide >= job.wide_columns) return;
  switch (job.dtype) {
    case DType::kFloat32: return store_gradient_as<float>(sums, job, wide, narrow);
    case DType::kBFloat16: return store_gradient_as<__nv_bfloat16>(sums, job, wide, narrow);
    case DType::kFloat16: return store_gradient_as<__half>(sums, job, wide, narrow);
  }
}

}  // namespace tileformer::hopper
