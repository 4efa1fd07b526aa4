// What the autograd functions share, whether they are written in C++ or in Python.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

// Whether a backward can run on the kernels. Not if it is itself being differentiated, or if a
// transform, a subclass or a mode must see its operators.
bool kernels_take(const Tensor& grad);

// Inside a backward that is being differentiated: `value` in the place of the node's input of that
// index, which it equals or is a cast of. Its gradient goes where that input's would.
Tensor as_input(const Tensor& value, size_t index);

// The scores' gradient, summed over the axes along which `mask` is shared.
inline Tensor mask_gradient(const Tensor& grad_scores, const Tensor& mask) {
  at::DimVector shared;
  for (int64_t axis = 0; axis < mask.dim(); ++axis) {
    if (mask.size(axis) != grad_scores.size(axis)) shared.push_back(axis);
  }
  return shared.empty() ? grad_scores : grad_scores.sum(shared, true, mask.scalar_type());
}

}  // namespace tileformer
