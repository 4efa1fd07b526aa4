// Norms and rotary positions on the heads of a projection, as a pass of their own.
#pragma once

#include <cuda_runtime_api.h>

#include "common/head_steps.h"

namespace tileformer {

// The matrices are contiguous [tokens, pitch].
struct HeadParams {
  int64_t tokens = 0;
  int64_t pitch = 0;
  int head_size = 0;
  DType dtype = DType::kFloat32;
  RotationTables tables;
  HeadRun runs[kMostHeadRuns];
  int run_count = 0;
  const void* source = nullptr;  // a backward needs it only for norms
  void* target = nullptr;        // may be the source; in a backward, the gradient, in and out
  int64_t partial_rows = 0;      // from head_partial_rows
};

int64_t head_partial_rows(int64_t tokens, int head_size, int multiprocessors);

void launch_prepare_heads(const HeadParams& params, cudaStream_t stream);
void launch_prepare_heads_backward(const HeadParams& params, cudaStream_t stream);

}  // namespace tileformer
