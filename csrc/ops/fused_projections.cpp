#include "ops/fused_projections.h"

#include <algorithm>

#include "ops/fusion_choice.h"
#include "ops/gpu.h"
#include "ops/linear.h"
#include "ops/split_gemm.h"

namespace tileformer {
namespace {

constexpr int64_t kLargestFusedExtent = int64_t{1} << 30;

// The product's operands, if the fused kernel can take it.
std::optional<hopper::GemmOperands> fusable(const Tensor& a, const Tensor& weight, int64_t n) {
  const int64_t m = row_count(a);
  const int64_t k = a.size(-1);
  const bool addressable = k > 0 && n > 0 && (k | n) % 8 == 0 &&
                           std::max({m, n, k, fused_tiles(m, n)}) <= kLargestFusedExtent;
  if (!on_hopper() || a.scalar_type() == at::kFloat || !addressable) return {};
  const DType dtype = dtype_of(a);
  return hopper::GemmOperands{dtype,
                              static_cast<int>(m),
                              static_cast<int>(n),
                              static_cast<int>(k),
                              address(a, dtype),
                              address(weight, dtype)};
}

// A forward and its backward get the same answer, since their sizes are the same.
std::optional<hopper::GemmOperands> fused_with_activation(const Tensor& a, const Tensor& weight,
                                                          int64_t n) {
  const auto operands = fusable(a, weight, n);
  return operands && fused_activation_is_faster(*operands) ? operands : std::nullopt;
}

std::optional<SplitGemm> split_projection(const Tensor& input, const Weight& weight) {
  return SplitGemm::plan_fused(Matrix::flat(input), Matrix::for_output(weight));
}

}  // namespace

Activated activate_projection(const Tensor& input, const Weight& weight, const ActivationStep& step,
                              Trace trace) {
  const bool traced = trace != Trace::kNone && step.activation != Activation::kRelu;
  const auto like_product = [&] {
    return allocate_rows(input, weight.size(0), input.scalar_type());
  };
  if (const auto operands = fused_with_activation(input, weight, weight.size(0))) {
    Activated result{like_product(), traced ? like_product() : Tensor()};
    hopper::ActivationEpilogue epilogue{any_vector(step.bias), step.activation, step.dropout,
                                        address(result.hidden, operands->dtype)};
    (trace == Trace::kProduct ? epilogue.product : epilogue.slope) =
        address(result.trace, operands->dtype);
    hopper::launch_gemm(*operands, epilogue, current_stream());
    return result;
  }
  if (const auto gemm = split_projection(input, weight)) {
    Activated result{like_product(), traced ? like_product() : Tensor()};
    gemm->run(hopper::SplitForward{.bias = floats(step.bias),
                                   .activation = step.activation,
                                   .dropout = step.dropout,
                                   .product = floats(result.trace),
                                   .out = floats(result.hidden)});
    return result;
  }
  const Tensor product = project(input, weight);
  Activated result{traced ? like_product() : product, traced ? product : Tensor()};
  apply_elementwise({product, step.bias, step.activation, step.dropout}, {}, result.hidden);
  return result;
}

Tensor differentiate_activation(const Tensor& grad_output, const Weight& next_weight,
                                const ActivationStep& step, const Activated& saved,
                                const Tensor& grad_bias, VectorGradients& vectors) {
  const bool gated = !saved.trace.defined();
  const Tensor& source = gated ? saved.hidden : saved.trace;
  if (const auto operands = fused_with_activation(grad_output, next_weight, next_weight.size(1))) {
    Tensor grad = allocate(source.sizes(), source.scalar_type());
    const auto [partials] =
        vectors.partials_for(ceil_div(operands->m, hopper::kGemmTileRows), grad_bias);
    hopper::launch_gemm(
        *operands,
        hopper::SlopeEpilogue{address(source, operands->dtype), gated, step.dropout.scale,
                              address(grad, operands->dtype), partials},
        current_stream());
    return grad;
  }
  const Tensor bias = gated ? Tensor() : step.bias;
  if (const auto gemm =
          SplitGemm::plan_fused(Matrix::flat(grad_output), Matrix::for_gradient(next_weight))) {
    Tensor grad = allocate(source.sizes(), source.scalar_type());
    const auto [partials] =
        vectors.partials_for(ceil_div(row_count(grad), hopper::kSplitSumRows), grad_bias);
    gemm->run(hopper::SplitBackward{floats(source), floats(bias), step.activation, step.dropout,
                                    floats(grad), partials});
    return grad;
  }
  Tensor grad = project_gradient(grad_output, next_weight);
  differentiate_elementwise({source, bias, step.activation, step.dropout}, grad, grad, grad_bias,
                            vectors);
  return grad;
}

Tensor differentiate_and_reactivate(const Tensor& grad_output, const Weight& next_weight,
                                    const ActivationStep& step, const Tensor& product,
                                    const Tensor& hidden, const Tensor& grad_bias,
                                    VectorGradients& vectors) {
  if (const auto operands = fused_with_activation(grad_output, next_weight, next_weight.size(1))) {
    Tensor grad = allocate(product.sizes(), product.scalar_type());
    const auto [partials] =
        vectors.partials_for(ceil_div(operands->m, hopper::kGemmTileRows), grad_bias);
    hopper::launch_gemm(*operands,
                        hopper::ReactivationEpilogue{address(product, operands->dtype),
                                                     any_vector(step.bias), step.activation,
                                                     step.dropout, address(hidden, operands->dtype),
                                                     address(grad, operands->dtype), partials},
                        current_stream());
    return grad;
  }
  Tensor grad = differentiate_activation(grad_output, next_weight, step, {.trace = product},
                                         grad_bias, vectors);
  apply_elementwise({product, step.bias, step.activation, step.dropout}, {}, hidden);
  return grad;
}

Tensor fused_residual_sum(const ResidualSum& terms, int64_t spared_bytes) {
  if (const auto gemm = split_projection(terms.input, terms.weight)) {
    Tensor sum = allocate(terms.residual.sizes(), at::kFloat);
    gemm->run(hopper::SplitForward{.bias = floats(terms.bias),
                                   .dropout = terms.dropout,
                                   .residual = floats(terms.residual),
                                   .out = floats(sum)});
    return sum;
  }
  const auto operands = fusable(terms.input, terms.weight, terms.weight.size(0));
  if (!operands || !fused_residual_is_faster(*operands, spared_bytes, gpu().multiProcessorCount)) {
    return {};
  }
  Tensor sum = allocate(terms.residual.sizes(), terms.residual.scalar_type());
  const DType stream = own_or_float32(sum, operands->dtype);
  hopper::launch_gemm(
      *operands,
      hopper::ResidualEpilogue{any_vector(terms.bias), terms.dropout, stream,
                               address(terms.residual, stream), address(sum, stream)},
      current_stream());
  return sum;
}

Tensor residual_sum(const ResidualSum& terms) {
  const int64_t pass_bytes = terms.input.element_size() + 2 * terms.residual.element_size();
  if (Tensor sum = fused_residual_sum(terms, pass_bytes); sum.defined()) return sum;
  Tensor sum = allocate(terms.residual.sizes(), terms.residual.scalar_type());
  apply_elementwise(
      {.x = project(terms.input, terms.weight), .bias = terms.bias, .dropout = terms.dropout},
      terms.residual, sum);
  return sum;
}

}  // namespace tileformer
