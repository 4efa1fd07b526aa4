// The online softmax, with a total that is right to float32's last bit at any length. The backward
// subtracts sum(grad_out * out) from numbers that may be close to it, and so magnifies its error.
#pragma once

#include "common/math.cuh"
#include "common/warp_mma.cuh"
#include "kernels/attention/portable/float32/traits.cuh"

namespace tileformer::portable::float32 {

// Not one fused multiply-add: with huge scores its rounded constant overflows the power.
__device__ __forceinline__ float exponential(float score, float largest, float score_unit) {
  return fast_exp2((score - largest) * score_unit);
}

template <int kLaneRows>
class CompensatedSoftmax {
 public:
  // `sink` is -inf for none.
  __device__ __forceinline__ CompensatedSoftmax(float score_unit, float sink) : unit_(score_unit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      largest_[i] = sink;
      total_[i] = sink != -INFINITY && lane_index() % kQuadSize == 0 ? 1.f : 0.f;
    }
  }

  // Turns row i of `scores` into unnormalised probabilities. Returns what brings earlier ones to
  // the same scale.
  template <int kCount>
  __device__ __forceinline__ float absorb(int i, float (&scores)[kCount]) {
    const float previous = largest_[i];
    largest_[i] = reduce_over_quad(fmaxf(previous, fold<kCount>(scores, Max{})), Max{});
    const float shift = finite_largest(i);
    const float shrink = exponential(previous, shift, unit_);
#pragma unroll
    for (float& score : scores) score = exponential(score, shift, unit_);
    const float kept = __fmul_rn(total_[i], shrink);
    const float added = fmaf(lost_[i], shrink, fold<kCount>(scores, Sum{}));
    total_[i] = kept + added;
    lost_[i] = kept - total_[i] + added;
    return shrink;
  }

  __device__ __forceinline__ RowStatistics finish(int i) const {
    const float total = reduce_over_quad(total_[i] + lost_[i], Sum{});
    return {finite_largest(i), total == 0.f ? 0.f : __frcp_rn(total)};
  }

 private:
  template <int kCount, class Combine>
  __device__ __forceinline__ static float fold(const float* values, Combine combine) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      return combine(fold<kCount / 2>(values, combine),
                     fold<kCount - kCount / 2>(values + kCount / 2, combine));
    }
  }

  // While a row has seen only hidden scores, -inf - -inf would be NaN.
  __device__ __forceinline__ float finite_largest(int i) const {
    return largest_[i] == -INFINITY ? 0.f : largest_[i];
  }

  float unit_;
  float largest_[kLaneRows];
  float total_[kLaneRows];      // this lane's share
  float lost_[kLaneRows] = {};  // what rounding has left out of it
};

}  // namespace tileformer::portable::float32
