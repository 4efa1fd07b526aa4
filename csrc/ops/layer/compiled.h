// The layer's two passes for torch.compile, which draws the seed and records the gradient itself.
#pragma once

#include "ops/layer/layer.h"

namespace tileformer::layer {

std::tuple<Tensor, SavedTensors> compiled_forward(const Tensor& input, MaybeParameters parameters,
                                                  MaybeMasks masks, MaybeTensor seed,
                                                  const Options& options, bool save);

// The caller holds the saved tensors too, so none is overwritten.
Gradients compiled_backward(const Tensor& grad_output, MaybeParameters parameters, MaybeMasks masks,
                            MaybeTensor seed, const Options& options,
                            const std::array<MaybeTensor, kSavedCount>& saved,
                            const Wanted& wanted);

// The words of ReLU gates for each token, if such a feed-forward block is narrow; otherwise 0.
int64_t narrow_gate_words(at::Device device, ScalarType dtype, int64_t tokens, int64_t width,
                          int64_t hidden);

}  // namespace tileformer::layer
