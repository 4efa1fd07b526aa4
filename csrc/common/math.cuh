// Scalar arithmetic for device code.
#pragma once

#include <type_traits>

namespace tileformer {

constexpr float kLog2E = 1.4426950408889634f;

struct Sum {
  __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The precision of these follows the output type: the special function unit's few lost bits
// vanish when the result is rounded to 16 bits, but not in float32.
template <class Output>
__device__ __forceinline__ float exp_for(float x) {
  return std::is_same_v<Output, float> ? expf(x) : fast_exp2(x * kLog2E);
}

template <class Output>
__device__ __forceinline__ float sigmoid_for(float x) {
  const float denominator = 1.f + exp_for<Output>(-x);
  return std::is_same_v<Output, float> ? 1.f / denominator : fast_reciprocal(denominator);
}

// A cap multiplies this by 50 or so before an exponential, which fast_tanh's error would not bear.
template <class Output>
__device__ __forceinline__ float tanh_for(float x) {
  if constexpr (std::is_same_v<Output, float>) return tanhf(x);
  const float quotient = fmaf(-2.f, fast_reciprocal(fast_exp2(x * (2 * kLog2E)) + 1.f), 1.f);
  return fabsf(x) < 0x1p-4f ? fmaf(x * x, x * (-1.f / 3), x) : quotient;
}

}  // namespace tileformer
