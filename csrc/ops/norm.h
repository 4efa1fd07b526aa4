// Layer norm and RMS norm, over the last axis.
#pragma once

#include <tuple>

#include "ops/tensors.h"

namespace tileformer {

// A norm's parameters may be float32 beside a 16-bit input, and anything under autocast.
void check_norm_dtype(const Tensor& parameter, const char* name, ScalarType input_dtype);

// Returns the output, and the statistics if `save`.
std::tuple<Tensor, Tensor> norm_forward(bool is_rms, const Tensor& input, const MaybeTensor& weight,
                                        const MaybeTensor& bias, double eps, bool save);

// Returns the gradients of the input, weight and bias; the last two if their dtype is given.
std::tuple<Tensor, Tensor, Tensor> norm_backward(bool is_rms, const Tensor& grad_output,
                                                 const Tensor& input, const Tensor& statistics,
                                                 const MaybeTensor& weight, bool wants_input,
                                                 MaybeDtype weight_dtype, MaybeDtype bias_dtype);

}  // namespace tileformer
