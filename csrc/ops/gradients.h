// What the autograd nodes share.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

// Whether a backward can run on the kernels. Not if it is itself being differentiated, or if a
// transform, a subclass or a mode must see its operators. It then runs on a reference in Python.
bool kernels_take(const Tensor& grad);

// Inside a backward that is being differentiated: `value` in the place of the node's input of that
// index, which it equals or is a cast of. Its gradient goes where that input's would.
Tensor as_input(const Tensor& value, size_t index);

// Autograd saves no tensor that was made under inference_mode, so such a one is copied.
inline Tensor saveable(const Tensor& tensor) {
  return tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
}

inline bool requires_grad(const MaybeTensor& tensor) { return tensor && tensor->requires_grad(); }

// The one object of its type. It holds Python's functions, and so must outlast Python.
template <class References>
References& immortal() {
  static auto* const references = new References;
  return *references;
}

}  // namespace tileformer
