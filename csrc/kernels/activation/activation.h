// Everything elementwise that follows a GEMM, in one pass:
//
//   y = residual + dropout(activation(x + bias))
//   y = residual + drop_path(scale * dropout(x + bias))    with BranchScales
//
// Matrices are contiguous [rows, width]. y's type is either x's or float32. An output may be an
// input itself where their types agree. Every pointer marked optional may be null.
#pragma once

#include <cuda_runtime_api.h>

#include "common/activation.h"
#include "common/branch_scales.h"
#include "common/dropout.h"
#include "common/dtype.h"

namespace tileformer {

struct ActivationProblem {
  int64_t rows = 0;
  int64_t width = 0;
  DType x_dtype = DType::kFloat32;
  DType y_dtype = DType::kFloat32;
  const void* x = nullptr;  // the identity's backward needs it only for the scale's gradient
  AnyVector bias;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  BranchScales scales;
};

struct ActivationForwardParams {
  ActivationProblem problem;
  const void* residual = nullptr;  // optional, in y's type
  void* y = nullptr;
};

struct ActivationBackwardParams {
  ActivationProblem problem;
  const void* grad_y = nullptr;
  void* grad_x = nullptr;    // optional
  int64_t partial_rows = 0;  // from activation_partial_rows
  // Optional, each [partial_rows, width]: a gradient is the sum of the rows.
  float* bias_partials = nullptr;
  float* scale_partials = nullptr;
};

int64_t activation_partial_rows(int64_t rows, int64_t width, int multiprocessors);

void launch_activation_forward(const ActivationForwardParams& params, cudaStream_t stream);
void launch_activation_backward(const ActivationBackwardParams& params, cudaStream_t stream);

}  // namespace tileformer
