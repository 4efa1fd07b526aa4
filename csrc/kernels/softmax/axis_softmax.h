// Plain softmax along the middle axis of [outer, width, inner], where row teams would be slow: for
// another axis than the last, and for rows that are very narrow, very wide or unaligned.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"

namespace tileformer {

struct AxisSoftmaxParams {
  int64_t outer = 0;
  int64_t width = 0;
  int64_t inner = 0;
  DType dtype = DType::kFloat32;
  const void* input = nullptr;  // or the probabilities, in a backward; all are 16-byte aligned
  const void* grad = nullptr;   // theirs, in a backward
  void* result = nullptr;
  int parts = 1;             // blocks that share the width
  float* partial = nullptr;  // [outer, inner, parts, 2], for more than one part
};

// Enough to fill the GPU.
int axis_softmax_parts(const AxisSoftmaxParams& params, int multiprocessors);
void launch_axis_softmax(const AxisSoftmaxParams& params, cudaStream_t stream);

}  // namespace tileformer
