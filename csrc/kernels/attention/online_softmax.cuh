// Softmax over keys that arrive a tile at a time. Each row keeps its largest score so far and the
// sum of exponentials relative to it; when the largest grows, what was summed earlier shrinks.
#pragma once

#include "common/math.cuh"
#include "common/tile_copy.cuh"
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

  // Turns scores into unnormalised probabilities, and brings `out` to the same scale. Only
  // the first kColumns take part.
  template <int kColumns, class Scores, class Out>
  __device__ __forceinline__ void absorb(Scores& scores, Out& out) {
    float shift[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float previous = largest_[i];
      largest_[i] = reduce_over_quad(fold<kColumns / 4>(previous, scores.at[i], Max{}), Max{});
      shift[i] = finite_largest(i);
      const float shrink = fast_exp2((previous - shift[i]) * unit_);
      total_[i] *= shrink;
#pragma unroll
      for (float& value : out.at[i]) value *= shrink;
    }
    // Column by column, so that rounded probabilities can take the registers that scores leave.
#pragma unroll
    for (int j = 0; j < kColumns / 4; ++j) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        // Not one fused multiply-add: with huge scores its rounded constant overflows the power.
        total_[i] += scores.at[i][j] = fast_exp2((scores.at[i][j] - shift[i]) * unit_);
      }
    }
  }

  // Keeps the compiler from putting off the sums, which would keep every probability in a register.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (float& total : total_) asm volatile("" : "+f"(total));
  }

  // Normalises row i of `out`, times `factor`.
  template <class Out>
  __device__ __forceinline__ SoftmaxStatistics finish(int i, Out& out, float factor) const {
    const float total = reduce_over_quad(total_[i], Sum{});
    const float inverse = total == 0.f ? 0.f : factor * fast_reciprocal(total);
#pragma unroll
    for (float& value : out.at[i]) value *= inverse;
    return {finite_largest(i), total == 0.f ? 0.f : __log2f(total)};
  }

 private:
  // In two chains, since one would wait out each instruction's latency.
  template <int kCount, class Combine>
  __device__ __forceinline__ static float fold(float first, const float* values, Combine combine) {
    float even = combine(first, values[0]);
    float odd = values[1];
#pragma unroll
    for (int j = 2; j < kCount; j += 2)
      even = combine(even, values[j]), odd = combine(odd, values[j + 1]);
    return combine(even, odd);
  }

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

// The dot product of one row of each matrix, by the four lanes of a quad: a query's expected_grad.
template <int kColumns, class T>
__device__ __forceinline__ float dot_over_quad(const GlobalMatrix<T>& a, const GlobalMatrix<T>& b,
                                               int row) {
  float sum = 0.f;
#pragma unroll
  for (int first = 0; first < kColumns; first += kQuadSize * kPackSize) {
    const int column = first + lane_index() % kQuadSize * kPackSize;
    const int count = row < a.rows && column < a.columns ? kPackSize : 0;
    const auto left = Pack<T>::template load<true>(a.from(row, column).data, count);
    const auto right = Pack<T>::template load<true>(b.from(row, column).data, count);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum += left[i] * right[i];
  }
  return reduce_over_quad(sum, Sum{});
}

}  // namespace tileformer
