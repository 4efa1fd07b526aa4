// Softmax over keys that arrive a tile at a time. Each row keeps its largest score so far and the
// sum of exponentials relative to it; when the largest grows, what was summed earlier shrinks.
#pragma once

#include "common/math.cuh"
#include "common/warp_mma.cuh"
#include "kernels/attention/attention.h"

namespace tileformer {

template <int kLaneRows>
class OnlineSoftmax {
 public:
  __device__ __forceinline__ explicit OnlineSoftmax(float score_unit) : unit_(score_unit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) largest_[i] = -INFINITY, total_[i] = 0.f;
  }

  // Turns scores into unnormalised probabilities, and brings `out` to the same scale.
  template <class Scores, class Out>
  __device__ __forceinline__ void absorb(Scores& scores, Out& out) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float previous = largest_[i];
#pragma unroll
      for (const float score : scores.at[i]) largest_[i] = fmaxf(largest_[i], score);
      largest_[i] = reduce_over_quad(largest_[i], Max{});
      const float shift = finite_largest(i);
      const float shrink = fast_exp2((previous - shift) * unit_);
      total_[i] *= shrink;
#pragma unroll
      for (float& value : out.at[i]) value *= shrink;
        // Not one fused multiply-add: with huge scores its rounded constant overflows the power.
#pragma unroll
      for (float& score : scores.at[i]) total_[i] += score = fast_exp2((score - shift) * unit_);
    }
  }

  // Normalises row i of `out`, times `factor`.
  template <class Out>
  __device__ __forceinline__ SoftmaxStatistics finish(int i, Out& out, float factor) const {
    const float total = reduce_over_quad(total_[i], Sum{});
    const float inverse = total == 0.f ? 0.f : factor / total;
#pragma unroll
    for (float& value : out.at[i]) value *= inverse;
    return {finite_largest(i), total == 0.f ? 0.f : __log2f(total)};
  }

 private:
  // While a row has seen only hidden scores, -inf - -inf would be NaN.
  __device__ __forceinline__ float finite_largest(int i) const {
    return largest_[i] == -INFINITY ? 0.f : largest_[i];
  }

  float unit_;
  float largest_[kLaneRows];
  float total_[kLaneRows];  // this lane's share
};

// The backward's probability, from a score as the forward saw it.
__device__ __forceinline__ float probability(float score, SoftmaxStatistics row, float score_unit) {
  return fast_exp2((score - row.largest) * score_unit - row.log2_total);
}

}  // namespace tileformer
