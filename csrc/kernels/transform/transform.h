// Moves elements between the two arrangements of head_layout.h.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"
#include "kernels/transform/head_layout.h"

namespace tileformer {

struct TransformParams {
  HeadLayout layout;
  DType dtype = DType::kFloat32;
  const void* source = nullptr;
  void* target = nullptr;
  const void* bias = nullptr;  // transform_0213 only; [parts * heads * head_size], may be null
};

// By token to by head, adding the bias.
void launch_transform_0213(const TransformParams& params, cudaStream_t stream);

// By head to by token.
void launch_transform4d_0213(const TransformParams& params, cudaStream_t stream);

}  // namespace tileformer
