// Integer helpers that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TILEFORMER_HOST_DEVICE __host__ __device__ __forceinline__
#define TILEFORMER_UNROLL _Pragma("unroll")
#else
#define TILEFORMER_HOST_DEVICE inline
#define TILEFORMER_UNROLL
#endif

namespace tileformer {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;
constexpr int kVectorBytes = 16;  // the widest access that one thread can make

template <class Integer>
TILEFORMER_HOST_DEVICE constexpr Integer ceil_div(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
TILEFORMER_HOST_DEVICE constexpr Integer round_up(Integer value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class... Pointees>
TILEFORMER_HOST_DEVICE bool vector_aligned(const Pointees*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kVectorBytes == 0;
}

}  // namespace tileformer
