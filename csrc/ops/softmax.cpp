#include "ops/softmax.h"

#include <c10/util/accumulate.h>

#include "common/launch.h"
#include "kernels/softmax/axis_softmax.h"
#include "kernels/softmax/softmax.h"
#include "tuning/softmax.h"

namespace tileformer {
namespace {

// With a gradient, `source` is the probabilities.
Tensor run(const Tensor& source, const Tensor& gradient, int64_t axis) {
  const OpScope scope(source);
  const Tensor input = dense(source), grad = dense(gradient);
  Tensor result = allocate(input.sizes(), input.scalar_type());
  const DType dtype = dtype_of(input);
  AxisSoftmaxParams p{c10::multiply_integers(input.sizes().slice(0, axis)),
                      input.size(axis),
                      c10::multiply_integers(input.sizes().slice(axis + 1)),
                      dtype,
                      address(input, dtype),
                      address(grad, dtype),
                      address(result, dtype)};
  const SoftmaxShape rows{p.outer, p.width, p.width, dtype, dtype};
  if (p.inner != 1 || !tuning::suits_row_teams(p.width)) {
    p.parts = axis_softmax_parts(p, multiprocessor_count());
    const c10::DataPtr partial =
        allocate_bytes(p.parts == 1 ? 0 : 2 * sizeof(float) * p.outer * p.inner * p.parts);
    p.partial = static_cast<float*>(partial.get());
    launch_axis_softmax(p, current_stream());
  } else if (grad.defined()) {
    launch_softmax_backward(
        {.shape = rows, .grad_dropped = p.grad, .probs = p.input, .grad_logits = p.result},
        current_stream());
  } else {
    launch_softmax_forward({.shape = rows, .scores = p.input, .probs = p.result}, current_stream());
  }
  return result;
}

}  // namespace

Tensor softmax_forward(const Tensor& input, int64_t axis) { return run(input, {}, axis); }

Tensor softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t axis) {
  return run(output, grad_output, axis);
}

}  // namespace tileformer
