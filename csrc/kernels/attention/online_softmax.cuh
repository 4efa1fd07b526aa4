// Softmax over keys that arrive a tile at a time. Each row keeps a reference score and the sum of
// exponentials relative to it. The reference moves up to the largest score only when that has
// outgrown it by some margin, which is rare after the first tile; what was summed earlier then
// shrinks. A row's results do not depend on the other rows of its warp.
#pragma once

#include "common/math.cuh"
#include "common/tile_copy.cuh"
#include "common/warp_mma.cuh"
#include "kernels/attention/attention.h"

namespace tileformer {

// Up to here, a score's exponent can be one multiply-add. Beyond, the rounding of its constant
// would show, and with huge scores overflow the power.
constexpr float kLargestPlainExponent = 256.f;

template <int kLaneRows>
struct RowFactors {
  float of_row[kLaneRows];

  template <class Out>
  __device__ __forceinline__ void multiply(Out& out) const {
    out.for_each([&](int i, int, float& value) { value *= of_row[i]; });
  }
};

template <int kLaneRows>
class OnlineSoftmax {
 public:
  // `sink` is -inf for none.
  __device__ __forceinline__ OnlineSoftmax(float score_unit, float sink) : unit_(score_unit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      reference_[i] = sink;
      total_[i] = sink != -INFINITY && lane_index() % kQuadSize == 0 ? own_weight(i) : 0.f;
    }
  }

  // Readies the first kColumns of `scores` for `exponentiate`. If a reference moves, this calls
  // `shrink(factors)` with what brings earlier probabilities to the new scale.
  template <int kColumns, class Scores, class Shrink>
  __device__ __forceinline__ void follow(Scores& scores, Shrink shrink) {
    float largest[kLaneRows];
    bool is_calm = true;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      largest[i] = largest_of<kColumns / 4>(scores.at[i]);
      is_calm &= is_near(i) & !outgrows(i, largest[i]);
    }
    if (__builtin_expect(__all_sync(kWholeWarp, is_calm), true)) return;

    RowFactors<kLaneRows> factors;
    bool has_far_row = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float score = reduce_over_quad(largest[i], Max{});
      const bool moves = is_near(i) ? outgrows(i, score) : score > reference_[i];
      factors.of_row[i] = moves ? fast_exp2((reference_[i] - score) * unit_) : 1.f;
      total_[i] *= factors.of_row[i];
      reference_[i] = moves ? score : reference_[i];
      has_far_row |= is_far(i);
    }
    shrink(factors);
    if (__builtin_expect(!__any_sync(kWholeWarp, has_far_row), true)) return;
    scores.for_each([&](int i, int j, float& score) {
      if (j < kColumns / 4) score -= is_far(i) ? reference_[i] : 0.f;
    });
  }

  // Turns those scores into unnormalised probabilities.
  template <int kColumns, class Scores>
  __device__ __forceinline__ void exponentiate(Scores& scores) {
    float offsets[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      offsets[i] = offset(i);
      asm volatile("" : "+f"(offsets[i]));  // or it is worked out again for each score
    }
    // Column by column, so that rounded probabilities can take the registers that scores leave.
    scores.by_columns([&](int i, int j, float& score) {
      if (j < kColumns / 4) total_[i] += score = fast_exp2(fmaf(score, unit_, offsets[i]));
    });
  }

  // Keeps the compiler from putting off the sums, which would keep every probability in a register.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (float& total : total_) asm volatile("" : "+f"(total));
  }

  // Calls `keep(i, statistics)` for each row. Returns what normalises the rows, times `factor`.
  template <class Keep>
  __device__ __forceinline__ RowFactors<kLaneRows> finish(float factor, Keep keep) const {
    RowFactors<kLaneRows> inverse;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float total = reduce_over_quad(total_[i], Sum{});
      inverse.of_row[i] = total == 0.f ? 0.f : factor * fast_reciprocal(total);
      const float log2_total = total == own_weight(i) ? 0.f : __log2f(total);
      keep(i, total == 0.f ? SoftmaxStatistics::empty() : SoftmaxStatistics{finite(i), log2_total});
    }
    return inverse;
  }

 private:
  static constexpr float kMargin = 4.f;  // as a power of two

  // In two chains, since one would wait out each instruction's latency.
  template <int kCount>
  __device__ __forceinline__ static float largest_of(const float* values) {
    float even = values[0], odd = values[1];
#pragma unroll
    for (int j = 2; j < kCount; j += 2)
      even = fmaxf(even, values[j]), odd = fmaxf(odd, values[j + 1]);
    return fmaxf(even, odd);
  }

  __device__ __forceinline__ bool is_near(int i) const {
    return fabsf(__fmul_rn(reference_[i], unit_)) <= kLargestPlainExponent;
  }

  __device__ __forceinline__ bool outgrows(int i, float score) const {
    return fmaf(score, unit_, -__fmul_rn(reference_[i], unit_)) > kMargin;
  }

  // While a row has seen only hidden scores, -inf - -inf would be NaN.
  __device__ __forceinline__ float finite(int i) const {
    return reference_[i] == -INFINITY ? 0.f : reference_[i];
  }

  // A far reference is taken off the scores first.
  __device__ __forceinline__ bool is_far(int i) const {
    return !is_near(i) && reference_[i] != -INFINITY;
  }

  __device__ __forceinline__ float offset(int i) const {
    return is_near(i) ? -__fmul_rn(reference_[i], unit_) : 0.f;
  }

  // The reference score's exponential: 1, but for the rounding of the offset.
  __device__ __forceinline__ float own_weight(int i) const {
    return is_far(i) ? 1.f : fast_exp2(fmaf(finite(i), unit_, offset(i)));
  }

  float unit_;
  float reference_[kLaneRows];
  float total_[kLaneRows];  // this lane's share
};

// The backward's probability, from a score as the forward saw it.
__device__ __forceinline__ float probability(float score, SoftmaxStatistics row, float score_unit) {
  return fast_exp2((score - row.reference) * score_unit - row.log2_total);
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
