// Masks, which have four axes and broadcast to [batch, heads, queries, keys].
#pragma once

#include <array>

#include "layer/steps/attention.h"
#include "ops/tensors.h"

namespace tileformer {

using MaybeMasks = std::array<MaybeTensor, kMaskCount>;

// It must have been `resolved`. `true_keeps` is what True means in a bool mask.
layer::MaskLayout layout_of_mask(const Tensor& mask, const std::array<int64_t, 4>& sizes,
                                 bool true_keeps);

// For a backward. Stock copies a bool mask, so users may overwrite theirs before then.
MaybeMasks masks_to_save(MaybeMasks masks);

// The scores' gradient, summed over the axes along which `mask` is shared.
Tensor mask_gradient(const Tensor& grad_scores, const Tensor& mask);

// Room for scores in memory, [batch, heads, queries, keys], whose rows are padded.
Tensor allocate_scores(const std::array<int64_t, 4>& sizes, ScalarType dtype);

}  // namespace tileformer
