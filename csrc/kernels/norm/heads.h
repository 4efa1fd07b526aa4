// What happens to each head of the queries and keys before attention: a norm, and then rotary
// positions, which turn its first features, in halves a and b, into
//
//   (a, b) * cos + (-b, a) * sin
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"
#include "kernels/norm/norm_kind.h"

namespace tileformer {

constexpr int kWidestPreparedHead = 256;

// Neighbouring heads that are treated alike.
struct HeadRun {
  int64_t first_column = 0;
  int heads = 0;
  bool rotates = false;
  NormKind norm = NormKind::kNone;
  AnyVector weight;
  AnyVector bias;
  float weight_offset = 0;
  float eps = 0;
  // Optional in a backward, each [partial_rows, head_size]: a gradient is the sum of the rows.
  float* weight_partials = nullptr;
  float* bias_partials = nullptr;
};

// Contiguous [rows, size]. Token t has row t % rows.
struct RotationTables {
  AnyVector cos;
  AnyVector sin;
  int64_t rows = 1;
  int size = 0;
};

// The matrices are contiguous [tokens, pitch].
struct HeadParams {
  static constexpr int kMostRuns = 3;
  int64_t tokens = 0;
  int64_t pitch = 0;
  int head_size = 0;
  DType dtype = DType::kFloat32;
  RotationTables tables;
  HeadRun runs[kMostRuns];
  int run_count = 0;
  const void* source = nullptr;  // a backward needs it only for norms
  void* target = nullptr;        // may be the source; in a backward, the gradient, in and out
  int64_t partial_rows = 0;      // from head_partial_rows
};

int64_t head_partial_rows(int64_t tokens, int head_size, int multiprocessors);

void launch_prepare_heads(const HeadParams& params, cudaStream_t stream);
void launch_prepare_heads_backward(const HeadParams& params, cudaStream_t stream);

}  // namespace tileformer
