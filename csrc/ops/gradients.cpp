#include "ops/gradients.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/custom_function.h>

namespace tileformer {

bool kernels_take(const Tensor& grad) {
  return !at::GradMode::is_enabled() && !at::isTensorSubclassLike(grad) &&
         !grad._fw_grad(0).defined();
}

Tensor as_input(const Tensor& value, size_t index) {
  Tensor input = value.variable_data();
  const auto node = torch::autograd::get_current_node();
  if (!at::GradMode::is_enabled() || !node) return input.set_requires_grad(true);
  if (const auto& edge = node->next_edge(index); edge.is_valid()) {
    torch::autograd::impl::set_gradient_edge(input, edge);
  }
  return input;
}

}  // namespace tileformer
