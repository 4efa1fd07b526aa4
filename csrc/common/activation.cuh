// Each activation as value(x, factor), which is scaled by dropout's factor, and backward(x, grad),
// at the precision that the type T needs.
#pragma once

#include "common/activation.h"
#include "common/math.cuh"

namespace tileformer {

struct Identity {
  __device__ __forceinline__ float value(float x, float factor) const { return x * factor; }
  __device__ __forceinline__ float backward(float, float grad) const { return grad; }
};

// The comparisons are the way round that lets NaN through.
struct Relu {
  __device__ __forceinline__ float value(float x, float factor) const {
    return x <= 0.f ? 0.f : x * factor;
  }
  __device__ __forceinline__ float backward(float x, float grad) const {
    return x <= 0.f ? 0.f : grad;
  }
};

// x * cdf(x), with the normal distribution's cdf.
struct ExactGelu {
  __device__ __forceinline__ float value(float x, float factor) const {
    return x * cdf(x) * factor;
  }
  __device__ __forceinline__ float backward(float x, float grad) const {
    constexpr float kInverseSqrtTwoPi = 0.3989422804014327f;
    return grad * (cdf(x) + x * kInverseSqrtTwoPi * expf(-0.5f * x * x));
  }

 private:
  __device__ __forceinline__ static float cdf(float x) {
    return 0.5f * (1.f + erff(x * 0.7071067811865476f));
  }
};

// The same for 16-bit types, where erff would make the kernels bound by arithmetic: cdf(x) is
// (1 + tanh(u)) / 2, with u an odd polynomial of degree five. The minimax fit is within 3e-5 of
// GELU and 1e-4 of its derivative. Value and derivative are written to share most of their terms.
struct FittedGelu {
  __device__ __forceinline__ float value(float x, float factor) const {
    return x * gate(x, factor);
  }
  __device__ __forceinline__ float backward(float x, float grad) const {
    const float slope_of_u = (5.f * kQuintic * square(x) + 3.f * kCubic) * square(x) + kLinear;
    // Spelt out, so that every kernel rounds it alike.
    return fmaf(value(x, grad), slope_of_u - slope_of_u * tanh_of_u(x), gate(x, grad));
  }

 private:
  static constexpr float kLinear = 0.79748579f;
  static constexpr float kCubic = 0.036987774f;
  static constexpr float kQuintic = -3.4726432e-04f;

  // Beyond this the polynomial would turn back, and tanh has long been 1.
  __device__ __forceinline__ static float square(float x) { return fminf(x * x, 50.f); }
  __device__ __forceinline__ static float tanh_of_u(float x) {
    return fast_tanh(x * ((kQuintic * square(x) + kCubic) * square(x) + kLinear));
  }
  __device__ __forceinline__ static float gate(float x, float factor) {
    return (0.5f * tanh_of_u(x) + 0.5f) * factor;
  }
};

template <class T>
using GeluErf = std::conditional_t<std::is_same_v<T, float>, ExactGelu, FittedGelu>;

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
  __device__ __forceinline__ float value(float x, float factor) const {
    return x * Sigmoid<T>(argument(x)).value * factor;
  }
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

// x * sigmoid(steepness * x): SiLU at 1, and quick GELU at 1.702. They share one copy of each loop.
template <class T>
struct Swish {
  __device__ __forceinline__ float value(float x, float factor) const {
    return x * Sigmoid<T>(steepness * x).value * factor;
  }
  __device__ __forceinline__ float backward(float x, float grad) const {
    const Sigmoid<T> gate(steepness * x);
    return grad * (gate.value + x * (steepness * gate.slope));
  }

  float steepness;
};

// Calls `body(function)`. The branch is taken once, outside the body's loops.
template <class T, class Body>
__device__ __forceinline__ void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kIdentity: return body(Identity{});
    case Activation::kRelu: return body(Relu{});
    case Activation::kGeluErf: return body(GeluErf<T>{});
    case Activation::kGeluTanh: return body(GeluTanh<T>{});
    case Activation::kSilu:
    case Activation::kQuickGelu:
      return body(Swish<T>{activation == Activation::kSilu ? 1.f : 1.702f});
  }
}

}  // namespace tileformer
