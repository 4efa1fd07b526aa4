// What a forward keeps for its backward, which recomputes the rest. It lies in one allocation.
//
// The choice does not depend on the batch or the length, so that a compiled graph can make it once.
#pragma once

#include "layer/problem.h"
#include "layer/steps/fp8.h"

namespace tileformer::layer {

// One for each of `outputs_of(block)`.
using Projected = std::array<Buffer, kMostOutputs>;

// Each is absent unless it is kept.
struct SavedBlock {
  Buffer first_weight;  // these two are casts
  Buffer last_weight;
  Projected first_exponents;  // these two are as in Fp8Weight
  Buffer last_exponent;
  Operand branch_input;
  Buffer norm_input;
  Buffer norm_statistics;
  Projected first_reduced;  // these two are as in Linear
  Buffer last_reduced;
  Projected projected;          // attention's inputs: by token, or if it is materialised by head
  Projected before_head_norms;  // by token
  Operand context;
  Buffer softmax;  // the statistics, or the probabilities
  Buffer dropped_probs;
  Operand hidden;
  Buffer product_or_slope;
  Operand gate_product;
  Buffer gates;
  Buffer branch;  // for a scale's gradient, before its bias; or for a norm's, after it
  Buffer branch_statistics;
};

using Saved = std::array<SavedBlock, kMostBlocks>;

// Whether a feed-forward block is one kernel, which saves none of its hidden activations.
bool suits_narrow_kernels(const Problem& problem, int block);

// Whether a gated block's product, its gradient and its hidden activations are in FP8 alone.
bool gates_in_fp8(const Problem& problem, int block);

// Where the first block takes the input as it is, it is saved by itself, and not as a copy. The
// copy would be the first thing in the allocation.
bool saves_input_itself(const Problem& problem);

// bytes = fixed + the sum over both sides of
//     for_each_token * its tokens + for_each_score * the layer's tokens * score_pitch(its length)
struct SavedSize {
  int64_t fixed = 0;
  std::array<int64_t, kSideCount> for_each_token{};
  std::array<int64_t, kSideCount> for_each_score{};  // of all heads
};

// For tokens that are not packed.
SavedSize saved_size(const Problem& problem);

// A result of the forward, and given or spent in the backward. `input` is for saves_input_itself.
Saved declare_saved(Planner& planner, const Problem& problem, Allocation::Kind kind,
                    const Buffer& input);

}  // namespace tileformer::layer
