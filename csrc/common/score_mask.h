// Masks on attention scores [batch, heads, queries, keys], as softmax and tiled attention see them.
#pragma once

#include "common/integer.h"

namespace tileformer {

enum class MaskKind : uint8_t { kTrueHides, kTrueKeeps, kFloat32, kBFloat16, kFloat16 };

// A strided view, read in place: an axis that the mask is shared along has stride 0.
struct ScoreMask {
  const void* data = nullptr;  // null when there is no mask
  MaskKind kind = MaskKind::kTrueHides;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  TILEFORMER_HOST_DEVICE int64_t head_offset(int64_t batch, int64_t head) const {
    return batch * batch_stride + head * head_stride;
  }
};

constexpr int kMaskCount = 2;  // a padding mask and a general one; their biases add up

struct Masking {
  ScoreMask masks[kMaskCount];
  bool causal = false;
  int causal_offset = 0;  // query i sees the keys up to i + causal_offset

  TILEFORMER_HOST_DEVICE bool has_masks() const {
    return masks[0].data != nullptr || masks[1].data != nullptr;
  }
};

}  // namespace tileformer
