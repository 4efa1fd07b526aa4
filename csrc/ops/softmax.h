// Softmax along an axis, which counts from 0.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

Tensor softmax_forward(const Tensor& input, int64_t axis);
Tensor softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t axis);

}  // namespace tileformer
