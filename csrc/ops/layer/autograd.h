// Layers as users call them: with a fresh seed, and recorded by autograd if they need a gradient.
#pragma once

#include <functional>

#include "ops/layer/call.h"

namespace tileformer::layer {

// One after the other, each with a node of its own, so that its gradients are handed over as soon
// as they are there.
Tensor run_layers(Tensor input, const std::vector<std::string_view>& descriptions,
                  const std::vector<std::vector<Tensor>>& tensors, MaybeMasks masks,
                  const MaybeTensor& starts, const Options& options);

// The backward on PyTorch's operators. It gets the output's gradient; the input, or else the saved
// bytes; the description; the tensors and the masks; which of the input and those are wanted;
// `starts` and the seed; and the options.
using Reference =
    std::function<std::vector<MaybeTensor>(Tensor, Tensor, std::string, std::vector<MaybeTensor>,
                                           std::vector<bool>, MaybeTensor, MaybeTensor, Options)>;

}  // namespace tileformer::layer
