// What a forward keeps for its backward, which recomputes the rest. It lies in one allocation.
//
// The choice does not depend on the batch or the length, so that a compiled graph can make it once.
#pragma once

#include "layer/problem.h"

namespace tileformer::layer {

// Each is absent unless it is kept.
struct SavedBlock {
  Buffer first_weight;  // these two are casts
  Buffer last_weight;
  Buffer branch_input;
  Buffer norm_input;
  Buffer norm_statistics;
  Buffer qkv;  // by token, or for materialised attention by head
  Buffer context;
  Buffer softmax;  // the statistics, or the probabilities
  Buffer dropped_probs;
  Buffer hidden;
  Buffer product_or_slope;
  Buffer gates;
};

using Saved = std::array<SavedBlock, kMostBlocks>;

// Where the first block takes the input as it is, it is saved by itself, and not as a copy. The
// copy would be the first thing in the allocation.
bool saves_input_itself(const Problem& problem);

// bytes = fixed + for_each_token * tokens + for_each_score * tokens * score_pitch(length)
struct SavedSize {
  int64_t fixed = 0;
  int64_t for_each_token = 0;
  int64_t for_each_score = 0;  // of all heads
};

// For tokens that are not packed.
SavedSize saved_size(const Problem& problem);

// A result of the forward, and given or spent in the backward. `input` is for saves_input_itself.
Saved declare_saved(Planner& planner, const Problem& problem, Allocation::Kind kind,
                    const Buffer& input);

}  // namespace tileformer::layer
