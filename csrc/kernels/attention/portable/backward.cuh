// What the backward's kernels pass to each other.
#pragma once

#include "kernels/attention/portable/launch.cuh"
#include "kernels/attention/scheduler.cuh"

namespace tileformer::portable {

constexpr int kSumRows = 16;

struct BackwardLaunch : AttentionBackwardParams {
  QueryTerms* query_terms;  // laid out as the statistics
  // Null for two passes. Otherwise the query gradient, in tiles of kSumRows queries, each in the
  // order of the registers and lanes that hold it.
  float* query_sums;
  int sum_columns;

  __device__ __forceinline__ float* lanes_sums(int tile, int first_column) const {
    return query_sums + (int64_t{tile} * sum_columns + first_column) * kSumRows + lane_index();
  }
};

// Calls `visit(address, element)` for tile m of a warp's result.
template <class Result, class Visit>
__device__ __forceinline__ void pair_with_sums(Result& result, int m, float* sums, Visit visit) {
#pragma unroll
  for (int index = 0; index < Result::kColumns / 2; ++index)
    visit(sums + index * kWarpSize, result.atom(m, index / 4, index % 4));
}

// The first of two passes, which also leaves the terms.
void launch_query_gradient(const BackwardLaunch& launch, cudaStream_t stream);
void launch_key_gradient(const BackwardLaunch& launch, cudaStream_t stream);

}  // namespace tileformer::portable
