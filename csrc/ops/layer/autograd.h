// Layers as users call them: with a fresh seed, and recorded by autograd if they need a gradient.
#pragma once

#include <functional>

#include "ops/layer/call.h"

namespace tileformer::layer {

// One after the other, each with a node of its own, so that its gradients are handed over as soon
// as they are there. Returns the last one's results.
std::vector<Tensor> run_layers(Tensor input, const std::vector<std::string_view>& descriptions,
                               const std::vector<std::vector<Tensor>>& tensors, Extras extras,
                               const Starts& starts, const Options& options);

// The backward on PyTorch's operators. It gets the results' gradients; the input, or else the saved
// bytes; the description; the tensors and the extra ones; which of the input and those are wanted;
// `starts` and the seed; and the options.
using Reference = std::function<std::vector<MaybeTensor>(
    std::vector<MaybeTensor>, Tensor, std::string, std::vector<MaybeTensor>, std::vector<bool>,
    Starts, MaybeTensor, Options)>;

}  // namespace tileformer::layer
