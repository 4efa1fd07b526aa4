// The attention op, in either form, on [batch, heads, length, size] tensors with any strides.
#pragma once

#include "ops/attention_setting.h"

namespace tileformer {

// Returns the output, then what the backward needs: the statistics and nothing (tiled), or the
// probabilities before and after dropout (materialised).
std::array<Tensor, 3> attention_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const MaybeMasks& masks, const MaybeTensor& seed,
                                        const AttentionOptions& options, bool save);

// Returns the gradients of the query, key and value, and (materialised) of the masked scores.
std::array<Tensor, 4> attention_backward(const Tensor& grad_out, const MaybeTensor& grad_weights,
                                         const Tensor& query, const Tensor& key,
                                         const Tensor& value, const MaybeMasks& masks,
                                         const MaybeTensor& seed, const AttentionOptions& options,
                                         const std::array<MaybeTensor, 3>& results);

}  // namespace tileformer
