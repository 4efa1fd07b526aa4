#include "ops/linear.h"

#include "ops/activation.h"
#include "ops/cast.h"

namespace tileformer {
namespace {

// A GEMM writes its operands' dtype or float32. Autograd converts where a third one is wanted.
ScalarType writable_dtype(ScalarType wanted, const Tensor& operand) {
  return wanted == operand.scalar_type() ? wanted : at::kFloat;
}

}  // namespace

Tensor project(const Tensor& input, const Weight& weight, const Tensor& bias) {
  Tensor output = allocate_rows(input, weight.size(0), input.scalar_type());
  if (input.size(-1) == 0 && bias.defined()) return output.copy_(bias);
  gemm(Matrix::flat(input), Matrix::for_output(weight), Matrix::flat(output), {.bias = bias});
  return output;
}

Tensor project_gradient(const Tensor& grad_output, const Weight& weight, Tensor sum) {
  const GemmTerms terms{.addend = sum};
  if (!sum.defined()) sum = allocate_rows(grad_output, weight.size(1), weight.scalar_type());
  gemm(Matrix::flat(grad_output), Matrix::for_gradient(weight), Matrix::flat(sum), terms);
  return sum;
}

Tensor weight_gradient(const Tensor& grad_output, const Tensor& input, ScalarType dtype) {
  Tensor gradient = allocate({grad_output.size(-1), input.size(-1)}, writable_dtype(dtype, input));
  gemm(Matrix::flat(grad_output).transposed(), Matrix::flat(input), Matrix::flat(gradient));
  return gradient;
}

std::tuple<Tensor, Tensor, Tensor> linear_forward(const Tensor& input, const Tensor& weight,
                                                  const MaybeTensor& bias,
                                                  std::optional<ScalarType> autocast_dtype) {
  const OpScope scope(input);
  const Tensor x = dense(input);
  const Tensor w = dense(weight);
  const Tensor b = dense(bias);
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
  CastBatch casts(autocast_dtype.value_or(x.scalar_type()));
  Tensor cast_input = casts.add(x);
  Tensor cast_weight = casts.add(w);
  const Tensor cast_bias = casts.add(b);
  casts.launch();
  return {project(cast_input, cast_weight, cast_bias), cast_input, cast_weight};
}

std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& grad_output,
                                                   const MaybeTensor& input,
                                                   const MaybeTensor& weight,
                                                   std::optional<ScalarType> input_dtype,
                                                   std::optional<ScalarType> weight_dtype,
                                                   std::optional<ScalarType> bias_dtype) {
  const OpScope scope(grad_output);
  const Tensor grad = dense(grad_output);
  Tensor grad_input;
  Tensor grad_weight;
  Tensor grad_bias;
  if (input_dtype) {
    const Tensor w = dense(weight);
    grad_input = allocate_rows(grad, w.size(1), writable_dtype(*input_dtype, w));
    gemm(Matrix::flat(grad), Matrix::flat(w), Matrix::flat(grad_input));
  }
  if (weight_dtype) grad_weight = weight_gradient(grad, dense(input), *weight_dtype);
  if (bias_dtype) {
    VectorGradients vectors;
    grad_bias = allocate({grad.size(-1)}, *bias_dtype);
    sum_rows(grad, grad_bias, vectors);
    vectors.finish();
  }
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace tileformer
