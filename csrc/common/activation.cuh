// Each activation as value(x) and backward(x, grad), at the precision that the type T needs.
#pragma once

#include "common/activation.h"
#include "common/math.cuh"

namespace tileformer {

struct Identity {
  __device__ __forceinline__ float value(float x) const { return x; }
  __device__ __forceinline__ float backward(float, float grad) const { return grad; }
};

// The comparisons are the way round that lets NaN through.
struct Relu {
  __device__ __forceinline__ float value(float x) const { return x <= 0.f ? 0.f : x; }
  __device__ __forceinline__ float backward(float x, float grad) const {
    return x <= 0.f ? 0.f : grad;
  }
};

// x * cdf(x), with the normal distribution's cdf.
template <class T>
struct GeluErf {
  __device__ __forceinline__ float value(float x) const { return x * cdf(x); }
  __device__ __forceinline__ float backward(float x, float grad) const {
    constexpr float kInverseSqrtTwoPi = 0.3989422804014327f;
    return grad * (cdf(x) + x * kInverseSqrtTwoPi * bell(x));
  }

 private:
  static constexpr float kSqrtHalf = 0.7071067811865476f;

  __device__ __forceinline__ static float bell(float x) {
    return std::is_same_v<T, float> ? expf(-0.5f * x * x) : fast_exp2(-0.5f * kLog2E * x * x);
  }

  // For 16-bit types erff would make the kernel bound by arithmetic. Abramowitz and Stegun's
  // formula 7.1.26 is within 1.5e-7 of erf, and shares its exponential with the derivative.
  __device__ __forceinline__ static float cdf(float x) {
    if (std::is_same_v<T, float>) return 0.5f * (1.f + erff(x * kSqrtHalf));
    const float t = fast_reciprocal(1.f + 0.3275911f * kSqrtHalf * fabsf(x));
    float series = 0.5f * 1.061405429f;
    series = series * t - 0.5f * 1.453152027f;
    series = series * t + 0.5f * 1.421413741f;
    series = series * t - 0.5f * 0.284496736f;
    series = series * t + 0.5f * 0.254829592f;
    const float tail = series * t * bell(x);
    return x < 0.f ? tail : 1.f - tail;
  }
};

// The slope is taken on the small side, where 1 - sigmoid does not cancel.
template <class T>
struct Sigmoid {
  __device__ __forceinline__ explicit Sigmoid(float x) {
    const float small = sigmoid_for<T>(-fabsf(x));
    value = x < 0.f ? small : 1.f - small;
    slope = small * (1.f - small);
  }

  float value;
  float slope;
};

// x * (1 + tanh(u)) / 2, which is x * sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
template <class T>
struct GeluTanh {
  __device__ __forceinline__ float value(float x) const { return x * sigmoid_for<T>(argument(x)); }
  __device__ __forceinline__ float backward(float x, float grad) const {
    const Sigmoid<T> gate(argument(x));
    return grad * (gate.value + x * gate.slope * (kLinear + 3.f * kCubic * x * x));
  }

 private:
  static constexpr float kLinear = 2.f * 0.7978845608028654f;
  static constexpr float kCubic = kLinear * 0.044715f;

  __device__ __forceinline__ static float argument(float x) {
    return x * (kLinear + kCubic * x * x);
  }
};

template <class T>
struct Silu {
  __device__ __forceinline__ float value(float x) const { return x * sigmoid_for<T>(x); }
  __device__ __forceinline__ float backward(float x, float grad) const {
    const Sigmoid<T> gate(x);
    return grad * (gate.value + x * gate.slope);
  }
};

// Calls `body(function)`. The branch is taken once, outside the body's loops.
template <class T, class Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kIdentity: return body(Identity{});
    case Activation::kRelu: return body(Relu{});
    case Activation::kGeluErf: return body(GeluErf<T>{});
    case Activation::kGeluTanh: return body(GeluTanh<T>{});
    case Activation::kSilu: return body(Silu<T>{});
  }
}

}  // namespace tileformer
