// One query's softmax, from the statistics that the forward for its dtype has left.
#pragma once

#include "common/math.cuh"
#include "kernels/attention/attention.h"

namespace tileformer {

template <class T>
class SavedSoftmax {
  // If so, the second word is an inverse, and no logarithm: see RowStatistics.
  static constexpr bool kIsFloat = std::is_same_v<T, float>;

 public:
  __device__ __forceinline__ SavedSoftmax() {}  // of a query that does not exist

  __device__ __forceinline__ explicit SavedSoftmax(const SoftmaxStatistics& saved) {
    const SoftmaxStatistics own = saved;
    reference_ = own.reference;
    inverse_total_ = kIsFloat ? own.log2_total : fast_exp2(-own.log2_total);
  }

  __device__ __forceinline__ static SoftmaxStatistics statistics(float reference, float total) {
    if (total == 0.f) return kIsFloat ? SoftmaxStatistics{} : SoftmaxStatistics::empty();
    return {reference, kIsFloat ? __frcp_rn(total) : log2f(total)};
  }

  __device__ __forceinline__ bool is_empty() const { return inverse_total_ == 0.f; }
  __device__ __forceinline__ float reference() const { return is_empty() ? -INFINITY : reference_; }

  // The sum of its exponentials, relative to a higher reference.
  __device__ __forceinline__ float total_below(float other, float score_unit) const {
    return is_empty() ? 0.f : fast_exp2((reference_ - other) * score_unit) / inverse_total_;
  }

  // At most 1, though a huge score that was summed in another order may have risen a long way.
  __device__ __forceinline__ float probability(float score, float score_unit) const {
    const float prob = fast_exp2((score - reference_) * score_unit) * inverse_total_;
    return is_empty() ? 0.f : prob > 1.f ? 1.f : prob;
  }

  // The gradient of such a score would be nothing but rounding error.
  __device__ __forceinline__ bool has_all_weight(float prob) const {
    return inverse_total_ == 1.f && prob > 0.5f;
  }

 private:
  float reference_ = 0.f;
  float inverse_total_ = 0.f;
};

}  // namespace tileformer
