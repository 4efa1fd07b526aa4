// dropout(activation(input @ up_weight^T + bias)) @ down_weight^T, with the hidden activations kept
// on chip. All tensors are dense, and the matrices have one dtype.
#pragma once

#include "ops/fused_projections.h"

namespace tileformer {

// Whether the kernels serve these sizes on the current GPU, and beat separate GEMMs.
bool is_narrow(ScalarType dtype, int64_t tokens, int64_t width, int64_t hidden);

struct NarrowFeedForward {
  Tensor input;
  Tensor up_weight;
  Tensor down_weight;
  ActivationStep step;
  Tensor gates;  // a bit for each hidden activation, which ReLU's backward needs
};

// Sets the block's gates if `save`, and if it has any.
Tensor narrow_feed_forward(NarrowFeedForward& block, bool save);

// Each has its parameter's shape and any dtype, or is absent.
struct NarrowGradients {
  Tensor input;
  bool add_to_input = false;
  Tensor up_weight;
  Tensor up_bias;
  Tensor down_weight;
};

// Fills the gradients. The input's is float32 or of the block's dtype, and may be `grad_branch`.
void differentiate_narrow_feed_forward(const NarrowFeedForward& block, const Tensor& grad_branch,
                                       const NarrowGradients& gradients);

}  // namespace tileformer
