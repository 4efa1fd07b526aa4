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
  const SoftmaxShape shape = shape_of(scores);
  launch_softmax_forward({.shape = shape,
                          .scores = address(scores, shape.score_dtype),
                          .probs = address(probs, shape.prob_dtype)},
                         current_stream());
  return probs;
}

Tensor softmax_backward(const Tensor& grad_output, const Tensor& output) {
  const OpScope scope(output);
  const Tensor grad = dense(grad_output);
  const Tensor probs = dense(output);
  Tensor grad_input = allocate(output.sizes(), output.scalar_type());
  const SoftmaxShape shape = shape_of(probs);
  launch_softmax_backward({.shape = shape,
                           .grad_dropped = address(grad, shape.score_dtype),
                           .probs = address(probs, shape.prob_dtype),
                           .grad_logits = address(grad_input, shape.prob_dtype)},
                          current_stream());
  return grad_input;
}

}  // namespace tileformer
