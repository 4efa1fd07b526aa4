// A block's attention, between tokens' projections and their context.
//
// Tiled attention reads the projections in place. Materialised attention takes them by head, and
// in whole rectangles: packed sequences are padded for it, and its dropout masks are then the same.
#pragma once

#include "layer/operands.h"
#include "layer/steps/heads.h"

namespace tileformer::layer {

struct Attended {
  Buffer context;  // by token
  Buffer softmax;  // these two are as in SavedBlock, and absent where no backward follows
  Buffer dropped_probs;
};

// Without dropout. Both declare the given buffers that they name.
Scores scores_of(Planner& planner, const Problem& problem, int block);
HeadSteps head_steps_of(Planner& planner, const Problem& problem, int block, const Outputs& outputs,
                        const std::vector<NormOperands>& norms);

class BlockAttention {
 public:
  BlockAttention(Planner& planner, const Problem& problem, int block, const BlockOperands& operands,
                 const SavedBlock& saved);

  // Computes one of `outputs_of(block)`, with the heads' norms and rotation: where it is saved, or
  // else into a temporary; and by token into `returned`, if that is present.
  void project(int index, const Operand& input, const Buffer& returned, bool is_repeat);

  // Or, in a backward, gets it from what is saved, if it can.
  bool restore(int index);

  // Into `saved`, or else temporaries, for each of the results that is needed.
  Attended attend(Attended saved, bool for_backward);

  // Returns the gradients of attention's inputs, by token. Those of the masks, or else the scores',
  // are results.
  Projected differentiate(const Attended& attended, const Buffer& grad_context,
                          const Wanted& wanted);

  // Takes those on through the heads' rotation and norms, in place.
  void differentiate_heads(const Projected& gradients, VectorSums& sums);

 private:
  HeadSteps head_steps(int index) const;
  void take(int index, const Buffer& by_token, const Buffer& by_head);

  Buffer temporary(const char* name, int64_t rows, int64_t columns);
  Buffer room_for_scores(const char* name);
  AttentionTensors heads(const Projected& projected, const Buffer& context) const;
  Heads heads(const Buffer& buffer, int64_t column, int64_t count, Side side) const;
  Buffer split_heads(const Buffer& by_token, Buffer by_head, Side side);
  Buffer merge_heads(const Buffer& by_head, Buffer by_token, Side side);
  void transform(const Buffer& source, const Buffer& target, Side side, bool to_heads);
  void move_sequences(const Buffer& packed, const Buffer& padded, Side side, bool packs);

  Planner& planner_;
  const Problem& problem_;
  int block_;
  const Attention& attention_;
  const BlockOperands& operands_;
  const SavedBlock& saved_;
  Shares shares_;
  std::vector<Outputs> outputs_;
  Side keys_side_;
  int64_t width_;  // of all the query's heads
  DType dtype_;
  Scores scores_;
  Projected projected_;
};

}  // namespace tileformer::layer
