// What each pass of a plain softmax sums along a line, and makes of that.
#pragma once

#include "common/math.cuh"

namespace tileformer {

// A line's sums travel as a float2 in both passes.
template <class T>
struct ForwardSums {
  static constexpr bool kHasGrad = false;
  static constexpr float kAbsent = -INFINITY;
  float largest = -INFINITY, total = 0.f;

  __device__ __forceinline__ float weight(float x) const {
    return exp_for<T>(x - (largest == -INFINITY ? 0.f : largest));
  }

  template <int kCount>
  __device__ __forceinline__ void add(const float (&values)[kCount], const float*) {
    const float earlier = largest;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, value);
    float sum = 0.f;
#pragma unroll
    for (const float value : values) sum += weight(value);
    total = fmaf(total, weight(earlier), sum);
  }

  __device__ __forceinline__ float2 pair() const { return {largest, total}; }

  __device__ __forceinline__ ForwardSums with(float2 other) const {
    ForwardSums both{fmaxf(largest, other.x)};
    both.total = __fmul_rn(total, both.weight(largest)) + __fmul_rn(other.y, both.weight(other.x));
    return both;
  }

  __device__ __forceinline__ void finish() { total = 1.f / total; }
  __device__ __forceinline__ float result(float value, float) const {
    return weight(value) * total;
  }

  // All of it at once. `over_team(value, combine)` reduces over the threads that hold the row.
  template <int kCount, class OverTeam>
  __device__ __forceinline__ static void of_held_row(float (&results)[kCount], const T* values,
                                                     const T*, OverTeam over_team) {
    ForwardSums sums;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.largest = fmaxf(sums.largest, results[i] = values[i]);
    sums.largest = over_team(sums.largest, Max{});
#pragma unroll
    for (float& result : results) sums.total += result = sums.weight(result);
    const float inverse = __frcp_rn(over_team(sums.total, Sum{}));
#pragma unroll
    for (float& result : results) result *= inverse;
  }
};

template <class T>
struct BackwardSums {
  static constexpr bool kHasGrad = true;
  static constexpr float kAbsent = 0.f;
  float expected = 0.f;

  template <int kCount>
  __device__ __forceinline__ void add(const float (&probs)[kCount], const float* grads) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += probs[i] * grads[i];
    expected += sum;
  }

  __device__ __forceinline__ float2 pair() const { return {expected, 0.f}; }
  __device__ __forceinline__ BackwardSums with(float2 other) const { return {expected + other.x}; }

  __device__ __forceinline__ void finish() {}
  __device__ __forceinline__ float result(float prob, float grad) const {
    return prob * (grad - expected);
  }

  template <int kCount, class OverTeam>
  __device__ __forceinline__ static void of_held_row(float (&results)[kCount], const T* probs,
                                                     const T* grads, OverTeam over_team) {
    BackwardSums sums;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums.expected += float(probs[i]) * float(grads[i]);
    sums.expected = over_team(sums.expected, Sum{});
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = sums.result(probs[i], grads[i]);
  }
};

}  // namespace tileformer
