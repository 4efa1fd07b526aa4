// The layer's attention between its two projections, in either form.
#pragma once

#include "ops/layer/call.h"

namespace tileformer::layer {

// By token for tiled attention, and by head for materialised.
Tensor project_qkv(const Call& call, const Tensor& input, const Weight& weight, const Tensor& bias);

struct Attended {
  Tensor context;
  Tensor softmax;  // statistics for tiled attention, probabilities for materialised
  Tensor dropped_probs;
};

// Only the context is sure to be present unless `save`.
Attended attend(const Call& call, const Tensor& qkv, bool save);

struct AttentionGradients {
  Tensor qkv;     // by token
  Tensor scores;  // from materialised attention alone
};

AttentionGradients differentiate_attention(const Call& call, const Tensor& qkv,
                                           const Attended& attended, const Tensor& grad_context);

}  // namespace tileformer::layer
