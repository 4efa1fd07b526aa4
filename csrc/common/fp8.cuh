// Into and out of the format of fp8.h.
#pragma once

#include <cuda_fp8.h>

#include "common/fp8.h"
#include "common/pack.cuh"

namespace tileformer {

using Fp8 = __nv_fp8_e4m3;

constexpr int kMantissaBits = 23;  // of float32

// Zero for an exponent of 0.
__device__ __forceinline__ float scale_of(int exponent) {
  return __int_as_float(exponent << kMantissaBits);
}

// 2^power, or zero where that is no normal number.
__device__ __forceinline__ float power_of_two(int power) {
  return scale_of(max(power + kExponentBias, 0));
}

// Or 0. Without a branch, so that several are on their way at once.
__device__ __forceinline__ int load_exponent_if(bool wanted, const uint8_t* source) {
  int exponent;
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %1, 0; mov.b32 %0, 0;\n"
      "@wanted ld.global.u8 %0, [%2]; }"
      : "=&r"(exponent)
      : "r"(int{wanted}), "l"(source));
  return exponent;
}

struct Fp8Scale {
  static constexpr unsigned kLargestPower = 7;  // of a value

  // The conversion saturates, so an infinity is passed on as NaN.
  __device__ __forceinline__ static Fp8Scale for_largest(float magnitude) {
    const unsigned field = __float_as_uint(magnitude) >> kMantissaBits;
    const Fp8Scale scale = of(max(field, kLargestPower) - kLargestPower);
    return {scale.exponent, fmaf(magnitude, 0.f, scale.inverse)};
  }

  __device__ __forceinline__ static Fp8Scale of(unsigned exponent) {
    return {exponent, exponent == 0 ? 0.f : scale_of(2 * kExponentBias - exponent)};
  }

  unsigned exponent;
  float inverse;
};

// Of anything with eight elements. It passes over a NaN, which stays one under any scale.
template <class Values>
__device__ __forceinline__ float largest_magnitude(const Values& values) {
  float largest = 0.f;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// Magnitudes are in the order of their bits.
__device__ __forceinline__ float largest_in_warp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(magnitude)));
}

#if __CUDA_ARCH__ >= 890
__device__ __forceinline__
#else
inline __device__ __noinline__  // it is long without the instruction
#endif
    uint32_t
    round_to_fp8(float4 four) {
  return __nv_fp8x4_e4m3(four).__x;
}

// Its elements are the values, without their scale.
template <>
class Pack<Fp8> {
 public:
  Pack() = default;

  template <class Values>
  __device__ __forceinline__ Pack(const Values& v, Fp8Scale scale) {
    const float s = scale.inverse;
#pragma unroll
    for (int i = 0; i < kPackSize; i += 4)
      words_[i / 4] = round_to_fp8({v[i] * s, v[i + 1] * s, v[i + 2] * s, v[i + 3] * s});
  }

  __device__ __forceinline__ float operator[](int i) const {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(words_[i / 4] >> (i % 4 / 2 * 16), __NV_E4M3);
    return i % 2 == 0 ? __low2float(pair) : __high2float(pair);
  }

  __device__ __forceinline__ uint32_t word(int index) const { return words_[index]; }

  template <bool kWhole>
  __device__ __forceinline__ static Pack load(const void* source, int count) {
    static_assert(kWhole);
    const uint2 both = count == kPackSize ? *static_cast<const uint2*>(source) : uint2{};
    Pack pack;
    pack.words_[0] = both.x, pack.words_[1] = both.y;
    return pack;
  }

  __device__ __forceinline__ void store_if(bool wanted, void* target) const {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
        "@wanted st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
        "l"(target), "r"(words_[0]), "r"(words_[1]));
  }

 private:
  uint32_t words_[2];
};

}  // namespace tileformer
