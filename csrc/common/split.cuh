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
//
// Tensor cores truncate, which shrinks a sum by about 2^-24, and along a chain of products that
// adds up. So one operand of each is kNudged: raised by as much, unless it is a bfloat16. Products
// of small integers then stay exact.
template <bool kNudged>
__device__ __forceinline__ void split_pair(float first, float second,
                                           uint32_t (&words)[kSplitParts]) {
  float rest[2] = {first * kSplitScale, second * kSplitScale};
  float nudge[2] = {};
#pragma unroll
  for (int part = 0; part < kSplitParts; ++part) {
    words[part] = pack_pair<__nv_bfloat16>(rest[0], rest[1]);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float taken = unpack_pair<__nv_bfloat16>(words[part], i == 1);
      rest[i] -= taken;
      if (kNudged && part == kHighPart) nudge[i] = rest[i] == 0.f ? 0.f : taken;
      if (kNudged && part == kMiddlePart) rest[i] = fmaf(nudge[i], 0x1p-24f, rest[i]);
    }
  }
}

}  // namespace tileformer
