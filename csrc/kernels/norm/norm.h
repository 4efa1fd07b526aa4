// Layer norm or RMS norm, with what precedes it in a transformer fused in:
//
//   z = stream + dropout(branch + branch_bias)
//   y = (z - mean(z)) / sqrt(var(z) + eps) * (weight + weight_offset) + bias
//
// Matrices are contiguous [rows, width]. The residual stream's type is either the branch's or
// float32. Every pointer marked optional may be null.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/fp8.h"
#include "common/norm_kind.h"

namespace tileformer {

// The mean is mean + mean_remainder: one float cannot place a mean that is far from zero
// precisely enough, measured against the row's spread.
struct alignas(16) RowStatistics {
  float mean;
  float mean_remainder;
  float inverse_deviation;
  float unused;
};

// A norm that has run. Applying it again to its input spares writing its output in float32.
struct EarlierNorm {
  const RowStatistics* statistics = nullptr;  // null for none
  AnyVector weight;
  AnyVector bias;
};

struct NormForwardParams {
  int64_t rows = 0;
  int64_t width = 0;
  DType branch_dtype = DType::kFloat32;
  DType stream_dtype = DType::kFloat32;
  const void* stream = nullptr;
  EarlierNorm stream_norm;       // only where the stream's type is wider than the branch's
  const void* branch = nullptr;  // optional: without it, z is the stream
  AnyVector branch_bias;
  Dropout dropout;
  AnyVector weight;
  AnyVector bias;
  float eps = 0;
  void* z = nullptr;                    // optional, in the stream's type
  void* y_as_stream = nullptr;          // optional
  void* y_as_branch = nullptr;          // optional: the next GEMM's operand
  RowStatistics* statistics = nullptr;  // optional, [rows]
  // Faster on rows that are not whole vectors, with sums in another order. Not with dropout.
  bool may_interleave = false;
  NormKind kind = NormKind::kLayer;
  float weight_offset = 0;
  Fp8Matrix y_in_fp8;  // optional, with a scale for each row, where norm_can_write_fp8
};

struct NormBackwardParams {
  int64_t rows = 0;
  int64_t width = 0;
  DType branch_dtype = DType::kFloat32;
  DType stream_dtype = DType::kFloat32;
  DType grad_y_dtype = DType::kFloat32;  // one of the two above
  const void* grad_y = nullptr;
  const void* grad_y_as_branch = nullptr;  // optional: added to a grad_y of a wider type
  const void* grad_skip = nullptr;         // optional: what reaches z around the norm, in pre-norm
  const void* z = nullptr;
  const RowStatistics* statistics = nullptr;
  AnyVector weight;
  Dropout dropout;
  void* grad_z = nullptr;       // optional; this is the stream's gradient
  void* grad_branch = nullptr;  // optional
  void* y_as_branch = nullptr;  // optional: the forward's output again, which needs the bias
  AnyVector bias;
  int64_t partial_rows = 0;  // from norm_partial_rows
  // Optional, each [partial_rows, width]: a gradient is the sum of the rows.
  float* weight_partials = nullptr;
  float* bias_partials = nullptr;
  float* branch_bias_partials = nullptr;
  bool may_interleave = false;  // as above
  NormKind kind = NormKind::kLayer;
  float weight_offset = 0;
};

bool norm_can_write_fp8(int64_t width);

int64_t norm_partial_rows(int64_t rows, int64_t width, int multiprocessors);

void launch_norm_forward(const NormForwardParams& params, cudaStream_t stream);
void launch_norm_backward(const NormBackwardParams& params, cudaStream_t stream);

}  // namespace tileformer
