#include "ops/norm.h"

#include "kernels/norm/norm.h"
#include "layer/steps/rows.h"
#include "ops/planning.h"

namespace tileformer {
namespace {

NormKind norm_kind(bool is_rms) { return is_rms ? NormKind::kRms : NormKind::kLayer; }

}  // namespace

void check_norm_dtype(const Tensor& parameter, const char* name, ScalarType input_dtype) {
  if (!parameter.defined() || parameter.scalar_type() == at::kFloat) return;
  check_dtype(parameter, name, input_dtype);
}

std::tuple<Tensor, Tensor> norm_forward(bool is_rms, const Tensor& input, const MaybeTensor& weight,
                                        const MaybeTensor& bias, double eps, bool save) {
  const OpScope scope(input);
  Launches op;
  const auto checked = [&](const MaybeTensor& parameter, const char* name) {
    const Tensor vector = dense(parameter);
    check_device(vector, name);
    check_shape(vector, name, {input.size(-1)});
    check_norm_dtype(vector, name, input.scalar_type());
    return op.matrix(vector);
  };
  const layer::NormWeights weights{.weight = checked(weight, "weight"),
                                   .bias = checked(bias, "bias"),
                                   .eps = eps,
                                   .stands_alone = true,
                                   .kind = norm_kind(is_rms)};
  const Tensor output = allocate(input.sizes(), input.scalar_type());
  const Tensor statistics =
      save ? allocate({row_count(input), layer::norm_statistics_width()}, at::kFloat) : Tensor();
  layer::normalise(op.planner(), {.weights = weights,
                                  .stream = op.matrix(dense(input)),
                                  .y_as_stream = op.matrix(output),
                                  .statistics = op.matrix(statistics)});
  op.run();
  return {output, statistics};
}

std::tuple<Tensor, Tensor, Tensor> norm_backward(bool is_rms, const Tensor& grad_output,
                                                 const Tensor& input, const Tensor& statistics,
                                                 const MaybeTensor& weight, bool wants_input,
                                                 MaybeDtype weight_dtype, MaybeDtype bias_dtype) {
  const OpScope scope(input);
  check_dtype(grad_output, "the gradient", input.scalar_type());
  Launches op;
  const auto vector = [&](MaybeDtype dtype) {
    return dtype ? allocate({input.size(-1)}, *dtype) : Tensor();
  };
  const Tensor grad_input = wants_input ? allocate(input.sizes(), input.scalar_type()) : Tensor();
  const Tensor grad_weight = vector(weight_dtype), grad_bias = vector(bias_dtype);
  const layer::NormWeights weights{
      .weight = op.matrix(dense(weight)), .stands_alone = true, .kind = norm_kind(is_rms)};
  layer::VectorSums sums(op.planner());
  layer::differentiate_norm(op.planner(),
                            {.weights = weights,
                             .z = op.matrix(dense(input)),
                             .statistics = op.matrix(dense(statistics)),
                             .grad_y = op.matrix(dense(grad_output)),
                             .grad_z = op.matrix(grad_input),
                             .grad_weight = op.matrix(grad_weight),
                             .grad_bias = op.matrix(grad_bias)},
                            sums);
  sums.finish();
  op.run();
  return {grad_input, grad_weight, grad_bias};
}

}  // namespace tileformer
