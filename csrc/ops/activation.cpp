#include "ops/activation.h"

#include "kernels/activation/activation.h"

namespace tileformer {
namespace {

ActivationProblem describe(const Elementwise& step, const Tensor& like_x, const Tensor& like_y) {
  return {.rows = row_count(like_y),
          .width = like_y.size(-1),
          .x_dtype = dtype_of(like_x),
          .y_dtype = dtype_of(like_y),
          .x = address(step.x, like_x.scalar_type()),
          .bias = any_vector(step.bias),
          .activation = step.activation,
          .dropout = step.dropout};
}

Elementwise checked_step(const Tensor& x, const MaybeTensor& bias, Activation activation,
                         const Dropout& dropout) {
  Elementwise step{dense(x), dense(bias), activation, dropout};
  check_device(step.bias, "bias");
  check_shape(step.bias, "bias", {x.size(-1)});
  return step;
}

}  // namespace

void apply_elementwise(const Elementwise& step, const Tensor& residual, const Tensor& y) {
  const ActivationProblem problem = describe(step, step.x, y);
  launch_activation_forward(
      {problem, address(residual, problem.y_dtype), address(y, problem.y_dtype)}, current_stream());
}

void differentiate_elementwise(const Elementwise& step, const Tensor& grad_y, const Tensor& grad_x,
                               const Tensor& grad_bias, VectorGradients& vectors) {
  if (!grad_x.defined() && !grad_bias.defined()) return;
  const Tensor& like_x = step.x.defined() ? step.x : grad_x;
  const ActivationProblem problem = describe(step, like_x.defined() ? like_x : grad_y, grad_y);
  const auto [partials] =
      vectors.partials_for(activation_partial_rows(problem.rows, problem.width), grad_bias);
  launch_activation_backward(
      {problem, address(grad_y, problem.y_dtype), address(grad_x, problem.x_dtype), partials},
      current_stream());
}

Tensor activation_forward(const Tensor& x, const MaybeTensor& bias, Activation activation,
                          DropoutSite site, double rate, const MaybeTensor& seed) {
  const OpScope scope(x);
  const Tensor key = dense(seed);
  Tensor y = allocate(x.sizes(), x.scalar_type());
  apply_elementwise(checked_step(x, bias, activation, dropout_at(site, rate, key)), {}, y);
  return y;
}

std::tuple<Tensor, Tensor> activation_backward(const Tensor& grad_y, const Tensor& x,
                                               const MaybeTensor& bias, Activation activation,
                                               DropoutSite site, double rate,
                                               const MaybeTensor& seed) {
  const OpScope scope(x);
  const Tensor key = dense(seed);
  const Tensor grad_x = allocate(x.sizes(), x.scalar_type());
  const Tensor grad_bias = bias ? allocate(bias->sizes(), bias->scalar_type()) : Tensor();
  VectorGradients vectors;
  differentiate_elementwise(checked_step(x, bias, activation, dropout_at(site, rate, key)),
                            dense(grad_y), grad_x, grad_bias, vectors);
  vectors.finish();
  return {grad_x, grad_bias};
}

}  // namespace tileformer
