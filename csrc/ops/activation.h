// dropout(activation(x + bias))
#pragma once

#include <tuple>

#include "common/activation.h"
#include "ops/tensors.h"

namespace tileformer {

Tensor activation_forward(const Tensor& x, const MaybeTensor& bias, Activation activation, int site,
                          double rate, const MaybeTensor& seed);

// Returns the gradients of x and the bias.
std::tuple<Tensor, Tensor> activation_backward(const Tensor& grad_y, const Tensor& x,
                                               const MaybeTensor& bias, Activation activation,
                                               int site, double rate, const MaybeTensor& seed);

// Over all axes but the last.
Tensor token_sums(const Tensor& by_token);

}  // namespace tileformer
