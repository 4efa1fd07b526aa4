#include "layer/steps/linear.h"

#include <algorithm>

#include "layer/steps/fused_product.h"

namespace tileformer::layer {
namespace {

Matrix columns_of(const Buffer& buffer, int64_t first, int64_t count) {
  return Matrix::batched(buffer.from_element(first), 1, buffer.rows, count, buffer.columns);
}

Buffer dropped(Planner& planner, const Buffer& input, const Drop& dropout) {
  if (!dropout) return input;
  const Buffer result = planner.temporary_like("adapter input", input);
  apply_pointwise(planner, {.dropout = dropout}, input, {}, result);
  return result;
}

bool wants_a_down(const AdapterBundle& bundle) {
  return std::ranges::any_of(bundle.members, [](const AdapterBundle::Member& member) {
    return static_cast<bool>(member.grad_down);
  });
}

}  // namespace

Buffer reduce_input(Planner& planner, const Linear& linear, const Buffer& input, bool is_repeat) {
  int64_t ranks = 0, column = 0;
  for (const AdapterBundle& bundle : linear.bundles) ranks += bundle.downs.rows;
  if (ranks == 0 || is_repeat) return linear.reduced;
  const Buffer reduced = linear.reduced
                             ? linear.reduced
                             : planner.temporary("reduced input", input.rows, ranks, input.dtype);
  for (const auto& [downs, dropout, scale, members] : linear.bundles) {
    gemm(planner, Matrix::of(dropped(planner, input, dropout)), Matrix::of(downs).transposed(),
         columns_of(reduced, std::exchange(column, column + downs.rows), downs.rows),
         {.alpha = scale});
  }
  return reduced;
}

void apply_linear(Planner& planner, const Linear& linear, const Operand& input,
                  const Buffer& output, bool is_repeat) {
  int64_t column = 0;
  for (const auto& [weight, bias] : linear.parts) {
    if (const auto product = FusedProduct::forward(planner.gpu(), input, weight);
        product && product->is_fp8()) {
      product->add_plain(planner, bias, output);
    } else {
      gemm(planner, Matrix::of(input.plain), weight.for_output(),
           columns_of(output, column, weight.matrix.rows), {.bias = bias});
    }
    column += weight.matrix.rows;
  }

  const Buffer reduced = reduce_input(planner, linear, input.plain, is_repeat);
  column = 0;
  for (const auto& [downs, dropout, scale, members] : linear.bundles) {
    for (const AdapterBundle::Member& member : members) {
      const Matrix result = columns_of(output, member.first_output, member.up.rows);
      gemm(planner, columns_of(reduced, column + member.first_rank, member.up.columns),
           Matrix::of(member.up).transposed(), result, {.addend = result.buffer});
    }
    column += downs.rows;
  }
}

LinearGradient::LinearGradient(Planner& planner, const Linear& linear, const Operand& grad_output,
                               Fp8WeightGradients& fp8_gradients)
    : planner_(&planner),
      linear_(&linear),
      fp8_gradients_(&fp8_gradients),
      grad_output_(grad_output),
      reduced_gradients_(linear.bundles.size()) {
  int64_t column = 0;
  for (const AdapterBundle& bundle : linear.bundles) {
    for (const AdapterBundle::Member& member : bundle.members) {
      if (!member.grad_up) continue;
      gemm(planner, columns_of(grad_output.plain, member.first_output, member.up.rows).transposed(),
           columns_of(linear.reduced, column + member.first_rank, member.up.columns),
           Matrix::of(member.grad_up));
    }
    column += bundle.downs.rows;
  }
}

const Operand& LinearGradient::grad_output() {
  if (linear_->is_fp8()) grad_output_ = with_fp8(*planner_, grad_output_);
  return grad_output_;
}

bool LinearGradient::reads_input() const {
  return linear_->grad_weight || std::ranges::any_of(linear_->bundles, wants_a_down);
}

void LinearGradient::differentiate_weights(const Operand& input) {
  if (const Buffer& result = linear_->grad_weight) {
    Operand left = grad_output(), right = linear_->is_fp8() ? with_fp8(*planner_, input) : input;
    if (linear_->transposes_gradient) std::swap(left, right);
    linear_->is_fp8() ? fp8_gradients_->add(left.fp8, right.fp8, result)
                      : differentiate_weight(*planner_, left.plain, right.plain, result);
  }
  for (size_t bundle = 0; bundle < linear_->bundles.size(); ++bundle) {
    if (wants_a_down(linear_->bundles[bundle])) differentiate_downs(bundle, input.plain);
  }
}

void LinearGradient::pass_back_through_weights(const Buffer& grad_input, bool add) {
  if (const auto product =
          FusedProduct::backward(planner_->gpu(), grad_output(), linear_->weight());
      product && product->is_fp8()) {
    return add ? product->add_joined(*planner_, {}, grad_input, grad_input)
               : product->add_plain(*planner_, {}, grad_input);
  }
  int64_t column = 0;
  for (const Linear::Part& part : linear_->parts) {
    gemm(*planner_, columns_of(grad_output_.plain, column, part.weight.matrix.rows),
         part.weight.for_gradient(), Matrix::of(grad_input),
         {.addend = add || column > 0 ? grad_input : Buffer()});
    column += part.weight.matrix.rows;
  }
}

void LinearGradient::pass_back(const Buffer& grad_input, bool add) {
  pass_back_through_weights(grad_input, add);
  for (size_t bundle = 0; bundle < linear_->bundles.size(); ++bundle) {
    const auto& [downs, dropout, scale, members] = linear_->bundles[bundle];
    const Buffer grad = cast_now(*planner_, reduced_gradient(bundle), downs.dtype);
    const Buffer term = !dropout ? grad_input
                                 : planner_->temporary("adapter input gradient", grad_input.rows,
                                                       grad_input.columns, downs.dtype);
    project_gradient(*planner_, grad, {downs}, term, !dropout);
    if (dropout) apply_pointwise(*planner_, {.dropout = dropout}, term, grad_input, grad_input);
  }
}

// `up` starts at zero and stays small. Beside float16 weights, stock keeps this product in float32,
// where it does not underflow; so those adapters come with `up_in_float32`.
Buffer LinearGradient::reduced_gradient(size_t bundle) {
  Buffer& grad = reduced_gradients_[bundle];
  if (grad) return grad;
  const auto& [downs, dropout, scale, members] = linear_->bundles[bundle];
  const bool is_wide = static_cast<bool>(members.front().up_in_float32);
  if (is_wide && !grad_output_in_float32_)
    grad_output_in_float32_ = cast_now(*planner_, grad_output_.plain, DType::kFloat32);
  const Buffer source = is_wide ? grad_output_in_float32_ : grad_output_.plain;
  grad = planner_->temporary("reduced gradient", source.rows, downs.rows, source.dtype);
  for (const AdapterBundle::Member& member : members) {
    gemm(*planner_, columns_of(source, member.first_output, member.up.rows),
         Matrix::of(is_wide ? member.up_in_float32 : member.up),
         columns_of(grad, member.first_rank, member.up.columns), {.alpha = scale});
  }
  return grad;
}

void LinearGradient::differentiate_downs(size_t bundle, const Buffer& input) {
  const auto& [downs, dropout, scale, members] = linear_->bundles[bundle];
  const Buffer grad = reduced_gradient(bundle);
  const Buffer seen = cast_now(*planner_, dropped(*planner_, input, dropout), grad.dtype);
  if (members.size() == 1 && members[0].grad_down.dtype == DType::kFloat32)
    return differentiate_weight(*planner_, grad, seen, members[0].grad_down);
  const Buffer joined =
      planner_->temporary("joined gradient", downs.rows, downs.columns, DType::kFloat32);
  differentiate_weight(*planner_, grad, seen, joined);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    Casts casts(*planner_, dtype);
    for (const AdapterBundle::Member& member : members) {
      if (member.grad_down && member.grad_down.dtype == dtype)
        casts.of(joined.part(member.first_rank, member.up.columns), member.grad_down);
    }
    casts.finish();
  }
}

}  // namespace tileformer::layer
