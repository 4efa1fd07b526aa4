#include "ops/linear.h"

#include "layer/steps/gemm.h"
#include "layer/steps/rows.h"
#include "ops/planning.h"

namespace tileformer {

std::tuple<Tensor, Tensor, Tensor> linear_forward(const Tensor& input, const Tensor& weight,
                                                  const MaybeTensor& bias,
                                                  MaybeDtype autocast_dtype) {
  const OpScope scope(input);
  const Tensor x = dense(input), w = dense(weight), b = dense(bias);
  TORCH_CHECK(x.dim() >= 1 && w.dim() == 2 && x.size(-1) == w.size(1),
              "tileformer: input of shape ", x.sizes(), " and weight of shape ", w.sizes(),
              " cannot be multiplied; they must be [..., in] and [out, in]");
  check_shape(b, "bias", {w.size(0)});
  check_device(w, "weight");
  check_device(b, "bias");
  if (!autocast_dtype) {
    check_dtype(w, "weight", x.scalar_type());
    check_dtype(b, "bias", x.scalar_type());
  }

  const ScalarType dtype = autocast_dtype.value_or(x.scalar_type());
  Launches op;
  layer::Casts casts(op.planner(), kernel_dtype(dtype));
  const auto cast = [&](const Tensor& tensor) -> std::pair<Tensor, layer::Buffer> {
    if (tensor.scalar_type() == dtype) return {tensor, op.matrix(tensor)};
    const Tensor copy = allocate(tensor.sizes(), dtype);
    return {copy, casts.of(op.matrix(tensor), op.matrix(copy))};
  };
  const auto [cast_input, rows] = cast(x);
  const auto [cast_weight, matrix] = cast(w);
  const layer::Buffer vector = casts.of(op.matrix(b));
  casts.finish();
  const Tensor output = allocate_rows(x, w.size(0), dtype);
  const bool is_just_bias = x.size(-1) == 0 && b.defined();
  if (!is_just_bias) layer::project(op.planner(), rows, {matrix}, vector, op.matrix(output));
  op.run();
  return {is_just_bias ? output.copy_(b) : output, cast_input, cast_weight};
}

std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& grad_output,
                                                   const MaybeTensor& input,
                                                   const MaybeTensor& weight,
                                                   MaybeDtype input_dtype, MaybeDtype weight_dtype,
                                                   MaybeDtype bias_dtype) {
  const OpScope scope(grad_output);
  Launches op;
  const layer::Buffer grad = op.matrix(dense(grad_output));
  // A GEMM writes its operands' dtype or float32. Autograd converts where a third one is wanted.
  const auto writable = [&](ScalarType wanted) {
    return wanted == grad_output.scalar_type() ? wanted : at::kFloat;
  };
  Tensor grad_input, grad_weight, grad_bias;
  if (input_dtype) {
    const Tensor w = dense(weight);
    grad_input = allocate_rows(grad_output, w.size(1), writable(*input_dtype));
    layer::project_gradient(op.planner(), grad, {op.matrix(w)}, op.matrix(grad_input), false);
  }
  if (weight_dtype) {
    const Tensor x = dense(input);
    grad_weight = allocate({grad.columns, x.size(-1)}, writable(*weight_dtype));
    layer::differentiate_weight(op.planner(), grad, op.matrix(x), op.matrix(grad_weight));
  }
  if (bias_dtype) grad_bias = allocate({grad.columns}, *bias_dtype);
  layer::VectorSums sums(op.planner());
  layer::sum_rows(op.planner(), grad, op.matrix(grad_bias), sums);
  sums.finish();
  op.run();
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace tileformer
