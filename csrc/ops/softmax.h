// Plain softmax over the last axis. Its fused form is part of materialised attention.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

Tensor softmax_forward(const Tensor& input);
Tensor softmax_backward(const Tensor& grad_output, const Tensor& output);

}  // namespace tileformer
