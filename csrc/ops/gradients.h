// What the autograd functions share, whether they are written in C++ or in Python.
#pragma once

#include <ATen/core/grad_mode.h>

#include "ops/tensors.h"

namespace tileformer {

// Opens every backward. `once_differentiable` would let a detached gradient through.
inline void refuse_double_backward() {
  TORCH_CHECK(!at::GradMode::is_enabled(),
              "tileformer's kernels do not support create_graph=True (double backward). Run the "
              "forward under torch.nn.attention.sdpa_kernel(SDPBackend.MATH), which selects stock "
              "PyTorch's operators.");
}

// The scores' gradient, summed over the axes along which `mask` is shared.
inline Tensor mask_gradient(const Tensor& grad_scores, const Tensor& mask) {
  at::DimVector shared;
  for (int64_t axis = 0; axis < mask.dim(); ++axis) {
    if (mask.size(axis) != grad_scores.size(axis)) shared.push_back(axis);
  }
  return shared.empty() ? grad_scores : grad_scores.sum(shared, true, mask.scalar_type());
}

}  // namespace tileformer
