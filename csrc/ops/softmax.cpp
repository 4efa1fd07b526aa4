#include "ops/softmax.h"

#include "kernels/softmax/softmax.h"

namespace tileformer {
namespace {

SoftmaxShape shape_of(const Tensor& tensor) {
  return {row_count(tensor), tensor.size(-1), tensor.size(-1), dtype_of(tensor), dtype_of(tensor)};
}

}  // namespace

Tensor softmax_forward(const Tensor& input) {
  const OpScope scope(input);
  const Tensor scores = dense(input);
  Tensor probs = allocate(input.sizes(), input.scalar_type());
  launch_softmax_forward(
      {.shape = shape_of(scores), .scores = address(scores), .probs = address(probs)},
      current_stream());
  return probs;
}

Tensor softmax_backward(const Tensor& grad_output, const Tensor& output) {
  const OpScope scope(output);
  const Tensor grad = dense(grad_output);
  const Tensor probs = dense(output);
  Tensor grad_input = allocate(output.sizes(), output.scalar_type());
  launch_softmax_backward({.shape = shape_of(probs),
                           .grad_dropped = address(grad),
                           .probs = address(probs),
                           .grad_logits = address(grad_input)},
                          current_stream());
  return grad_input;
}

}  // namespace tileformer
