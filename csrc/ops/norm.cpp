#include "ops/norm.h"

namespace tileformer {
namespace {

// The dtype of the first of `tensors` that is present.
template <class... Tensors>
DType first_dtype(const Tensor& tensor, const Tensors&... others) {
  if constexpr (sizeof...(others) > 0) {
    if (!tensor.defined()) return first_dtype(others...);
  }
  return dtype_of(tensor);
}

}  // namespace

Tensor allocate_norm_statistics(const Tensor& z) {
  return allocate({row_count(z), sizeof(RowStatistics) / sizeof(float)}, at::kFloat);
}

void normalise(const NormInputs& in, const NormOutputs& out) {
  const DType branch = first_dtype(in.branch, out.y_as_branch, in.stream);
  const DType stream = dtype_of(in.stream);
  launch_norm_forward({.rows = row_count(in.stream),
                       .width = in.stream.size(-1),
                       .branch_dtype = branch,
                       .stream_dtype = stream,
                       .stream = address(in.stream, stream),
                       .stream_norm = in.stream_norm,
                       .branch = address(in.branch, branch),
                       .branch_bias = any_vector(in.branch_bias),
                       .dropout = in.dropout,
                       .weight = any_vector(in.weight),
                       .bias = any_vector(in.bias),
                       .eps = static_cast<float>(in.eps),
                       .z = address(out.z, stream),
                       .y_as_stream = address(out.y_as_stream, stream),
                       .y_as_branch = address(out.y_as_branch, branch),
                       .statistics = pointer_to<RowStatistics, float>(out.statistics)},
                      current_stream());
}

void differentiate_norm(const NormGradientInputs& in, const NormGradients& out,
                        VectorGradients& vectors) {
  const int64_t rows = row_count(in.z);
  const int64_t width = in.z.size(-1);
  const auto [weight_partials, bias_partials, branch_bias_partials] =
      vectors.partials_for(norm_partial_rows(rows, width), out.weight, out.bias, out.branch_bias);
  const DType branch = first_dtype(out.branch, out.y_as_branch, in.grad_y);
  const DType stream = dtype_of(in.z);
  const DType grad_y = dtype_of(in.grad_y) == branch ? branch : stream;
  launch_norm_backward({.rows = rows,
                        .width = width,
                        .branch_dtype = branch,
                        .stream_dtype = stream,
                        .grad_y_dtype = grad_y,
                        .grad_y = address(in.grad_y, grad_y),
                        .grad_y_as_branch = address(in.grad_y_as_branch, branch),
                        .grad_skip = address(in.grad_skip, stream),
                        .z = address(in.z, stream),
                        .statistics = pointer_to<RowStatistics, float>(in.statistics),
                        .weight = any_vector(in.weight),
                        .dropout = in.dropout,
                        .grad_z = address(out.z, stream),
                        .grad_branch = address(out.branch, branch),
                        .y_as_branch = address(out.y_as_branch, branch),
                        .bias = any_vector(in.bias),
                        .weight_partials = weight_partials,
                        .bias_partials = bias_partials,
                        .branch_bias_partials = branch_bias_partials},
                       current_stream());
}

void check_norm_dtype(const Tensor& parameter, const char* name, ScalarType input_dtype) {
  if (!parameter.defined() || parameter.scalar_type() == at::kFloat) return;
  check_dtype(parameter, name, input_dtype);
}

std::tuple<Tensor, Tensor> layer_norm_forward(const Tensor& input, const MaybeTensor& weight,
                                              const MaybeTensor& bias, double eps, bool save) {
  const OpScope scope(input);
  const NormInputs in{
      .stream = dense(input), .weight = dense(weight), .bias = dense(bias), .eps = eps};
  for (const auto& [vector, name] : {std::pair{in.weight, "weight"}, {in.bias, "bias"}}) {
    check_device(vector, name);
    check_shape(vector, name, {input.size(-1)});
    check_norm_dtype(vector, name, input.scalar_type());
  }
  const NormOutputs out{.y_as_stream = allocate(input.sizes(), input.scalar_type()),
                        .statistics = save ? allocate_norm_statistics(input) : Tensor()};
  normalise(in, out);
  return {out.y_as_stream, out.statistics};
}

std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad_output,
                                                       const Tensor& input,
                                                       const Tensor& statistics,
                                                       const MaybeTensor& weight, bool wants_input,
                                                       std::optional<ScalarType> weight_dtype,
                                                       std::optional<ScalarType> bias_dtype) {
  const OpScope scope(input);
  NormGradients gradients;
  if (wants_input) gradients.z = allocate(input.sizes(), input.scalar_type());
  if (weight_dtype) gradients.weight = allocate({input.size(-1)}, *weight_dtype);
  if (bias_dtype) gradients.bias = allocate({input.size(-1)}, *bias_dtype);
  VectorGradients vectors;
  differentiate_norm({.grad_y = dense(grad_output),
                      .z = dense(input),
                      .statistics = dense(statistics),
                      .weight = dense(weight)},
                     gradients, vectors);
  vectors.finish();
  return {gradients.z, gradients.weight, gradients.bias};
}

}  // namespace tileformer
