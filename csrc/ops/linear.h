// output = input @ weight^T + bias
#pragma once

#include <tuple>

#include "ops/tensors.h"

namespace tileformer {

// Under autocast the operands are cast to `autocast_dtype`. Returns the output, and the input and
// weight as the GEMM took them.
std::tuple<Tensor, Tensor, Tensor> linear_forward(const Tensor& input, const Tensor& weight,
                                                  const MaybeTensor& bias,
                                                  MaybeDtype autocast_dtype);

// Returns the gradients of the input, weight and bias. Each is computed if its dtype is given; the
// input's needs the weight, and the weight's the input.
std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& grad_output,
                                                   const MaybeTensor& input,
                                                   const MaybeTensor& weight,
                                                   MaybeDtype input_dtype, MaybeDtype weight_dtype,
                                                   MaybeDtype bias_dtype);

}  // namespace tileformer
