// Layer norm over the last axis of z = stream + dropout(branch + branch_bias), on dense tensors.
#pragma once

#include <tuple>

#include "kernels/norm/norm.h"
#include "ops/tensors.h"
#include "ops/vector_gradients.h"

namespace tileformer {

struct NormInputs {
  Tensor stream;
  Tensor branch;  // without it, z is the stream
  Tensor branch_bias;
  Dropout dropout;
  Tensor weight;
  Tensor bias;
  double eps = 0;
  EarlierNorm stream_norm;
};

// The tensors to fill; any may be absent.
struct NormOutputs {
  Tensor z;
  Tensor y_as_stream;
  Tensor y_as_branch;
  Tensor statistics;
};

struct NormGradientInputs {
  Tensor grad_y;
  Tensor grad_y_as_branch;
  Tensor grad_skip;  // what reaches z around the norm
  Tensor z;
  Tensor statistics;
  Tensor weight;
  Tensor bias;  // for y_as_branch alone
  Dropout dropout;
};

// The gradients to fill; any may be absent.
struct NormGradients {
  Tensor z;
  Tensor branch;
  Tensor branch_bias;
  Tensor weight;
  Tensor bias;
  Tensor y_as_branch;  // no gradient, but the forward's output again
};

Tensor allocate_norm_statistics(const Tensor& z);

void normalise(const NormInputs& inputs, const NormOutputs& outputs);

void differentiate_norm(const NormGradientInputs& inputs, const NormGradients& gradients,
                        VectorGradients& vectors);

// A norm's parameters may be float32 beside a 16-bit input, and anything under autocast.
void check_norm_dtype(const Tensor& parameter, const char* name, ScalarType input_dtype);

// The op. Returns the output, and the statistics if `save`.
std::tuple<Tensor, Tensor> layer_norm_forward(const Tensor& input, const MaybeTensor& weight,
                                              const MaybeTensor& bias, double eps, bool save);

// Returns the gradients of the input, weight and bias; the last two if their dtype is given.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad_output,
                                                       const Tensor& input,
                                                       const Tensor& statistics,
                                                       const MaybeTensor& weight, bool wants_input,
                                                       std::optional<ScalarType> weight_dtype,
                                                       std::optional<ScalarType> bias_dtype);

}  // namespace tileformer
