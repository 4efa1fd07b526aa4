// Attention with the scores in memory: score GEMM, masked softmax with dropout, context GEMM.
// All head tensors are contiguous, with as many key heads as query heads.
#pragma once

#include "ops/attention_setting.h"

namespace tileformer {

// Each is [batch, heads, queries, keys].
struct Probabilities {
  Tensor probs;    // before dropout; absent where dropout is on and nothing is saved
  Tensor dropped;  // absent without dropout

  const Tensor& weights() const { return dropped.defined() ? dropped : probs; }
};

// Fills `tensors.out`.
Probabilities materialised_forward(const HeadTensors& tensors, const AttentionSetting& setting,
                                   bool save);

// Reads `gradients.out` and the optional `grad_weights`, and fills the other three.
// Returns the gradient of the masked scores, which is also any mask's.
Tensor materialised_backward(const HeadTensors& tensors, const Probabilities& probabilities,
                             const AttentionSetting& setting, const HeadTensors& gradients,
                             const Tensor& grad_weights);

}  // namespace tileformer
