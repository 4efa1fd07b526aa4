// The middle of a gated feed-forward block:
//
//   hidden = dropout(activation(gate) * other)
//
// `product` is contiguous [rows, 2 * width]: each row is the gate, and then the other half.
#pragma once

#include <cuda_runtime_api.h>

#include "common/activation.h"
#include "common/dropout.h"
#include "common/dtype.h"

namespace tileformer {

struct GateParams {
  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  const void* product = nullptr;
  void* hidden = nullptr;  // optional in a backward, where it may be grad_hidden itself
  // These two make it a backward.
  const void* grad_hidden = nullptr;
  void* grad_product = nullptr;  // may be `product` itself
};

void launch_gate(const GateParams& params, cudaStream_t stream);

}  // namespace tileformer
