// Attention, tiled or with the scores in memory.
#pragma once

#include <array>

#include "common/score_mask.h"
#include "layer/planner.h"

namespace tileformer::layer {

enum class AttentionKind : uint8_t { kMaterialised, kPortable, kHopper };

// How a mask is read as [batch, heads, queries, keys]. An axis that it is shared along has stride
// 0.
struct MaskLayout {
  MaskKind kind = MaskKind::kTrueHides;
  std::array<int64_t, 4> strides{};

  bool operator==(const MaskLayout&) const = default;
};

struct Mask {
  Buffer buffer;
  MaskLayout layout;
};

// dropout(softmax(scale * query @ key^T + masks)), of [batch, heads, queries, keys].
struct Scores {
  AttentionKind kind = AttentionKind::kMaterialised;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  double scale = 1;
  bool causal = false;
  std::array<Mask, kMaskCount> masks;
  Drop dropout;
  Buffer starts;  // for tiled attention on packed tokens: see SequenceAxis

  int64_t rows() const { return batch * heads * queries; }
  Masking masking(Launcher& at) const;
};

// A view of [batch, heads, length, size], whose last stride is 1.
struct Heads {
  Buffer buffer;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 3> strides{};

  static Heads contiguous(const Buffer& buffer, const std::array<int64_t, 4>& sizes) {
    return {buffer, sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3]}};
  }
};

// Or their gradients.
struct AttentionTensors {
  Heads query;
  Heads key;
  Heads value;
  Heads out;
};

// Words in a query's statistics, which tiled attention leaves for its backward.
int64_t softmax_statistics_width();

// `statistics` may be absent.
void attend_tiled(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                  const Buffer& statistics);

// Reads `gradients.out`, and fills the other three.
void differentiate_tiled(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                         const Buffer& statistics, const AttentionTensors& gradients);

// Scores in memory are [scores.rows(), score_pitch(keys)], so that their rows are whole vectors.
int64_t score_pitch(int64_t keys);

struct Probabilities {
  Buffer probs;    // before dropout; may be absent if there is dropout, and no backward
  Buffer dropped;  // absent without dropout

  const Buffer& weights() const { return dropped ? dropped : probs; }
};

// The tensors are contiguous, with as many key heads as query heads.
void attend_materialised(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                         const Probabilities& results);

// Also fills `grad_scores`, which is any mask's gradient too. `grad_weights` is float32, or absent.
void differentiate_materialised(Planner& planner, const Scores& scores,
                                const AttentionTensors& tensors, const Probabilities& saved,
                                const AttentionTensors& gradients, const Buffer& grad_weights,
                                const Buffer& grad_scores);

}  // namespace tileformer::layer
