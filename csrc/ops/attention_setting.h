// What both forms of attention take besides their tensors.
#pragma once

#include <array>

#include "common/score_mask.h"
#include "ops/tensors.h"

namespace tileformer {

enum class AttentionKind : uint8_t { kMaterialised, kPortable, kHopper };

// Each has four axes, and broadcasts to [batch, heads, queries, keys].
using MaybeMasks = std::array<MaybeTensor, kMaskCount>;

struct AttentionOptions {
  AttentionKind kind = AttentionKind::kMaterialised;
  double scale = 1;
  double dropout = 0;
  bool causal = false;
  bool true_keeps = false;  // what True means in a bool mask
};

// A view of a mask that broadcasts to `sizes`. It must have been `resolved`.
ScoreMask describe_mask(const Tensor& mask, const std::array<int64_t, 4>& sizes, bool true_keeps);

// Points into the seed and `starts`, which must outlive it.
struct AttentionSetting {
  // `score_sizes` is [batch, heads, queries, keys]. With `starts`, which only tiled attention
  // takes, the tensors are a batch of one that holds all sequences: see SequenceAxis.
  AttentionSetting(const AttentionOptions& options, const MaybeMasks& masks, const Tensor& seed,
                   const std::array<int64_t, 4>& score_sizes, const Tensor& starts = {});

  AttentionKind kind;
  double scale;
  Masking masking;
  Dropout dropout;
  std::array<int64_t, 4> score_sizes;
  const int32_t* starts;

 private:
  std::array<Tensor, kMaskCount> masks_;  // that `masking` points into
};

// Each is [batch, heads, length, size]; or the gradients of those.
struct HeadTensors {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor out;
};

}  // namespace tileformer
