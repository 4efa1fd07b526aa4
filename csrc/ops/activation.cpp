#include "ops/activation.h"

#include "layer/steps/rows.h"
#include "ops/planning.h"

namespace tileformer {
namespace {

layer::Buffer checked_bias(Launches& op, const Tensor& x, const MaybeTensor& bias) {
  const Tensor vector = dense(bias);
  check_device(vector, "bias");
  check_shape(vector, "bias", {x.size(-1)});
  return op.matrix(vector);
}

}  // namespace

Tensor activation_forward(const Tensor& x, const MaybeTensor& bias, Activation activation, int site,
                          double rate, const MaybeTensor& seed) {
  const OpScope scope(x);
  Launches op;
  Tensor y = allocate(x.sizes(), x.scalar_type());
  layer::apply_pointwise(op.planner(),
                         {checked_bias(op, x, bias), activation, op.dropout(site, rate, seed)},
                         op.matrix(dense(x)), {}, op.matrix(y));
  op.run();
  return y;
}

std::tuple<Tensor, Tensor> activation_backward(const Tensor& grad_y, const Tensor& x,
                                               const MaybeTensor& bias, Activation activation,
                                               int site, double rate, const MaybeTensor& seed) {
  const OpScope scope(x);
  Launches op;
  const Tensor grad_x = allocate(x.sizes(), x.scalar_type());
  const Tensor grad_bias = bias ? allocate(bias->sizes(), bias->scalar_type()) : Tensor();
  layer::VectorSums sums(op.planner());
  layer::differentiate_pointwise(
      op.planner(), {checked_bias(op, x, bias), activation, op.dropout(site, rate, seed)},
      op.matrix(dense(x)), op.matrix(dense(grad_y)), op.matrix(grad_x), op.matrix(grad_bias), sums);
  sums.finish();
  op.run();
  return {grad_x, grad_bias};
}

Tensor token_sums(const Tensor& by_token) {
  const OpScope scope(by_token);
  Launches op;
  Tensor result = allocate({by_token.size(-1)}, by_token.scalar_type());
  layer::VectorSums sums(op.planner());
  layer::sum_rows(op.planner(), op.matrix(dense(by_token)), op.matrix(result), sums);
  sums.finish();
  op.run();
  return result;
}

}  // namespace tileformer
