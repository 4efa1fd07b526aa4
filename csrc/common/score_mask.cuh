// Reading a mask of any kind as the number that it adds to a score.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "common/score_mask.h"

namespace tileformer {

// Calls `body(bias_at)`, where bias_at(offset) is a float. The branch on the kind is taken once,
// outside the body's loops.
template <class Body>
__device__ __forceinline__ void with_mask_reader(const ScoreMask& mask, Body body) {
  const auto read_as = [&](auto element) {
    const auto* biases = static_cast<const decltype(element)*>(mask.data);
    body([biases](int64_t offset) { return static_cast<float>(__ldg(biases + offset)); });
  };
  if (mask.kind == MaskKind::kFloat32) {
    read_as(float{});
  } else if (mask.kind == MaskKind::kBFloat16) {
    read_as(__nv_bfloat16{});
  } else if (mask.kind == MaskKind::kFloat16) {
    read_as(__half{});
  } else {
    const auto* flags = static_cast<const uint8_t*>(mask.data);
    const float if_true = mask.kind == MaskKind::kTrueHides ? -INFINITY : 0.f;
    const float if_false = mask.kind == MaskKind::kTrueHides ? 0.f : -INFINITY;
    body([=](int64_t offset) { return __ldg(flags + offset) ? if_true : if_false; });
  }
}

}  // namespace tileformer
