// Attention on [batch, heads, length, size] tensors.
#pragma once

#include "ops/masks.h"

namespace tileformer {

struct AttentionOptions {
  layer::AttentionKind kind = layer::AttentionKind::kMaterialised;
  double scale = 1;
  double dropout = 0;
  bool causal = false;
  bool true_keeps = false;  // what True means in a bool mask
};

// Returns the output; the statistics or the probabilities; and those after dropout.
std::array<Tensor, 3> attention_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const MaybeMasks& masks, const MaybeTensor& seed,
                                        const AttentionOptions& options, bool save);

// `results` are the forward's. Returns the gradients of the query, key and value; and from
// materialised attention, of the scores.
std::array<Tensor, 4> attention_backward(const Tensor& grad_out, const MaybeTensor& grad_weights,
                                         const Tensor& query, const Tensor& key,
                                         const Tensor& value, const MaybeMasks& masks,
                                         const MaybeTensor& seed, const AttentionOptions& options,
                                         const std::array<MaybeTensor, 3>& results);

}  // namespace tileformer
