// y = residual + dropout(activation(x + bias)), on dense tensors.
#pragma once

#include <tuple>

#include "common/activation.h"
#include "ops/tensors.h"
#include "ops/vector_gradients.h"

namespace tileformer {

struct Elementwise {
  Tensor x;  // the identity's backward does not need it
  Tensor bias;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
};

// `y` may be x itself.
void apply_elementwise(const Elementwise& step, const Tensor& residual, const Tensor& y);

// Fills those of `grad_x` and `grad_bias` that are present. `grad_x` may be grad_y itself.
void differentiate_elementwise(const Elementwise& step, const Tensor& grad_y, const Tensor& grad_x,
                               const Tensor& grad_bias, VectorGradients& vectors);

// The gradient of a bias that was simply added, if `grad_bias` is present.
inline void sum_rows(const Tensor& grad_y, const Tensor& grad_bias, VectorGradients& vectors) {
  differentiate_elementwise({}, grad_y, {}, grad_bias, vectors);
}

// The op.
Tensor activation_forward(const Tensor& x, const MaybeTensor& bias, Activation activation,
                          DropoutSite site, double rate, const MaybeTensor& seed);

// Returns the gradients of x and the bias.
std::tuple<Tensor, Tensor> activation_backward(const Tensor& grad_y, const Tensor& x,
                                               const MaybeTensor& bias, Activation activation,
                                               DropoutSite site, double rate,
                                               const MaybeTensor& seed);

}  // namespace tileformer
