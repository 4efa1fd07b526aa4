// A block's attention, between tokens' projections and their context.
//
// Tiled attention reads the projections in place. Materialised attention takes them by head, and
// in whole rectangles: packed sequences are padded for it, and its dropout masks are then the same.
#pragma once

#include "layer/operands.h"

namespace tileformer::layer {

struct Attended {
  Buffer context;  // by token
  Buffer softmax;  // these two are as in SavedBlock, and absent where no backward follows
  Buffer dropped_probs;
};

class BlockAttention {
 public:
  BlockAttention(Planner& planner, const Problem& problem, int block,
                 const BlockOperands& operands);

  // Gives it those of `outputs_of(block)` that are there already.
  void take(const Projected& saved) { projected_ = saved; }

  // Or computes one: into `saved`, or else a temporary; and by token into `returned`, if present.
  void project(int index, const Buffer& input, const Buffer& saved, const Buffer& returned,
               bool is_repeat);

  // Likewise, for each of the results that is needed.
  Attended attend(Attended saved, bool for_backward);

  // Returns the gradients of the projections, by token. Those of the masks, or else the scores',
  // are results.
  Projected differentiate(const Attended& attended, const Buffer& grad_context,
                          const Wanted& wanted, VectorSums& sums);

 private:
  const Projected& normalised(bool for_backward);
  void differentiate_head_norms(Projected& gradients, VectorSums& sums);
  Buffer row_for_each_head(Buffer buffer) const;

  Buffer temporary(const char* name, int64_t rows, int64_t parts);
  Buffer room_for_scores(const char* name);
  AttentionTensors heads(const Projected& projected, const Buffer& context) const;
  Heads heads(const Buffer& buffer, int part, Side side) const;
  Buffer split_heads(const Buffer& by_token, Buffer by_head, Side side);
  Buffer merge_heads(const Buffer& by_head, Buffer by_token, Side side);
  void transform(const Buffer& source, const Buffer& target, Side side, bool to_heads);
  void move_sequences(const Buffer& packed, const Buffer& padded, Side side, bool packs);

  Planner& planner_;
  const Problem& problem_;
  const BlockOperands& operands_;
  std::vector<Outputs> outputs_;
  Side keys_side_;
  int64_t width_;  // of all heads
  DType dtype_;
  Scores scores_;
  Projected projected_;
  Projected normalised_;
  std::array<Buffer, 2> head_statistics_;
};

}  // namespace tileformer::layer
