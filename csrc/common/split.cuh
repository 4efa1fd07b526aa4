// A float32 as the exact sum of three bfloat16 parts, which tensor cores multiply without error.
//
// The parts have float32's exponent range, so the low ones of a number under 2^-110 would
// underflow. Every number is therefore raised by 2^16 first, which makes even subnormals exact. The
// price is that numbers from 2^112 and sums from 2^96 overflow. That always shows as inf or NaN, so
// a kernel recomputes such results with plain multiply-adds.
#pragma once

#include "common/pack.cuh"

namespace tileformer {

enum SplitPart : uint8_t { kHighPart, kMiddlePart, kLowPart, kSplitParts };

constexpr float kSplitScale = 0x1p16f;
constexpr float kUndoSplitScales = 1.f / (kSplitScale * kSplitScale);  // of a product

// Each word has a part of `first` in its low half, and that part of `second` in its high half.
__device__ __forceinline__ void split_pair(float first, float second,
                                           uint32_t (&words)[kSplitParts]) {
  first *= kSplitScale, second *= kSplitScale;
#pragma unroll
  for (uint32_t& word : words) {
    word = pack_pair<__nv_bfloat16>(first, second);
    first -= unpack_pair<__nv_bfloat16>(word, false);
    second -= unpack_pair<__nv_bfloat16>(word, true);
  }
}

}  // namespace tileformer
