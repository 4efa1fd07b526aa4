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
  std::array<int64_t, 4> sizes{};  // its own, and so its gradient's

  DType gradient_dtype() const;
  bool operator==(const MaskLayout&) const = default;
};

struct Mask {
  Buffer buffer;
  MaskLayout layout;
};

// dropout(softmax(scale * query @ key^T + masks)), of [batch, heads, queries, keys]. For packed
// tokens, the lengths are the longest.
struct Scores {
  AttentionKind kind = AttentionKind::kMaterialised;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  double scale = 1;
  Band band;
  std::array<Mask, kMaskCount> masks;
  Drop dropout;
  // Only tiled attention has the rest: see AttentionParams and SequenceAxis.
  double softcap = 0;
  Buffer sinks;
  Buffer query_starts;
  Buffer key_starts;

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
void attend_tiled(Planner& planner, Scores scores, AttentionTensors tensors,
                  const Buffer& statistics);

// The gradients of what is added to the scores, or set beside them. Each may be absent.
struct BiasGradients {
  std::array<Buffer, kMaskCount> masks;  // contiguous
  Buffer sinks;
};

// Reads `gradients.out`, and fills the other three.
void differentiate_tiled(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                         const Buffer& statistics, const AttentionTensors& gradients,
                         const BiasGradients& bias_gradients);

// The weights that tiled attention has used: contiguous [batch, heads, queries, keys], or their
// mean over the heads.
void recompute_weights(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                       const Buffer& statistics, bool averages, const Buffer& weights);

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
