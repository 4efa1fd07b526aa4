// A block's attention, between tokens' projections and their context.
//
// Tiled attention reads the projections in place. Materialised attention takes them by head, and
// in whole rectangles: packed sequences are padded for it, and its dropout masks are then the same.
#pragma once

#include "layer/saved.h"
#include "layer/steps/gemm.h"

namespace tileformer::layer {

struct Attended {
  Buffer context;  // by token
  Buffer softmax;  // these two are as in SavedBlock, and absent where no backward follows
  Buffer dropped_probs;
};

class SelfAttention {
 public:
  SelfAttention(Planner& planner, const Problem& problem, int block, const Drop& dropout);

  // Into `saved`, or else a temporary.
  Buffer project_qkv(const Buffer& input, const Weight& weight, const Buffer& bias,
                     const Buffer& saved);

  // Likewise, for each of the results that is needed.
  Attended attend(const Buffer& qkv, Attended saved, bool for_backward);

  // Returns the gradient of the projections, by token. Those of the masks, or else the scores', are
  // results.
  Buffer differentiate(const Buffer& qkv, const Attended& attended, const Buffer& grad_context,
                       const Wanted& wanted);

 private:
  Buffer temporary(const char* name, int64_t rows, int64_t parts);
  Buffer room_for_scores(const char* name);
  AttentionTensors heads(const Buffer& qkv, const Buffer& context) const;
  Buffer split_heads(const Buffer& by_token, const Buffer& bias, Buffer by_head);
  Buffer merge_heads(const Buffer& by_head, Buffer by_token);
  void transform(const Buffer& source, const Buffer& target, const Buffer& bias, bool to_heads);
  void move_sequences(const Buffer& packed, const Buffer& padded, bool packs);

  Planner& planner_;
  const Problem& problem_;
  int64_t width_;  // of all heads
  DType dtype_;
  Scores scores_;
};

}  // namespace tileformer::layer
