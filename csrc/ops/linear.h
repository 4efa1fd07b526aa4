// The three GEMMs of output = input @ weight^T + bias.
#pragma once

#include <tuple>

#include "ops/gemm.h"

namespace tileformer {

// These three take dense operands of one dtype.
Tensor project(const Tensor& input, const Weight& weight, const Tensor& bias = {});

// Adds to `sum` in place and returns it, if there is one.
Tensor project_gradient(const Tensor& grad_output, const Weight& weight, Tensor sum = {});

// In `dtype`, which is the parameter's: under autocast the GEMM writes float32 itself.
Tensor weight_gradient(const Tensor& grad_output, const Tensor& input, ScalarType dtype);

// The op. Under autocast the operands are cast to `autocast_dtype`. Returns the output, and the
// input and weight as the GEMM took them.
std::tuple<Tensor, Tensor, Tensor> linear_forward(const Tensor& input, const Tensor& weight,
                                                  const MaybeTensor& bias,
                                                  std::optional<ScalarType> autocast_dtype);

// Returns the gradients of the input, weight and bias. Each is computed if its dtype is given; the
// input's needs the weight, and the weight's the input.
std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& grad_output,
                                                   const MaybeTensor& input,
                                                   const MaybeTensor& weight,
                                                   std::optional<ScalarType> input_dtype,
                                                   std::optional<ScalarType> weight_dtype,
                                                   std::optional<ScalarType> bias_dtype);

}  // namespace tileformer
