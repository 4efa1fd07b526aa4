// pointwise(input @ up_weight^T) @ down_weight^T, with the hidden activations kept on chip.
#pragma once

#include "layer/steps/rows.h"

namespace tileformer::layer {

// Whether the kernels serve these widths, and beat separate GEMMs; and whether these tokens.
bool is_narrow(const Gpu& gpu, DType dtype, int64_t width, int64_t hidden);
bool narrow_block_takes(int64_t tokens);

// Words for each token, with a bit for each of ReLU's gates.
int64_t gate_words(int64_t hidden);

struct NarrowBlock {
  Buffer input;
  Buffer up_weight;
  Buffer down_weight;
  Pointwise pointwise;
  Buffer gates;  // which the forward fills if they are present, and ReLU's backward needs
};

void run_narrow_block(Planner& planner, const NarrowBlock& block, const Buffer& branch);

// Any may be absent.
struct NarrowGradients {
  Buffer input;  // float32 or of the block's dtype; it may be the branch's gradient itself
  bool add_to_input = false;
  Buffer up_weight;
  Buffer up_bias;
  Buffer down_weight;
};

void differentiate_narrow_block(Planner& planner, const NarrowBlock& block,
                                const Buffer& grad_branch, const NarrowGradients& gradients);

}  // namespace tileformer::layer
