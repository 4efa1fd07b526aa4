#include "layer/steps/gate.h"

#include "kernels/activation/gate.h"
#include "layer/steps/fused_product.h"

namespace tileformer::layer {
namespace {

void add_gate_pass(Planner& planner, const Pointwise& inner, const Buffer& product,
                   const Buffer& hidden, const Buffer& grad_hidden, const Buffer& grad_product) {
  planner.add(grad_product ? "gate gradient" : "gate", [=, dtype = product.dtype](Launcher& at) {
    at.launch(launch_gate, GateParams{product.rows, product.columns / 2, dtype, inner.activation,
                                      at.dropout(inner.dropout), at.read(product, dtype),
                                      at.write(hidden, dtype), at.read(grad_hidden, dtype),
                                      at.write(grad_product, dtype)});
  });
}

}  // namespace

void apply_gate(Planner& planner, const Pointwise& inner, const Buffer& product,
                const Buffer& hidden) {
  add_gate_pass(planner, inner, product, hidden, {}, {});
}

void project_and_gate(Planner& planner, const Linear& first, const Buffer& input,
                      const Pointwise& inner, const Buffer& product, const Buffer& hidden) {
  const int64_t n = hidden.columns;
  const Buffer& weight = first.parts.front().weight.matrix;
  auto fused = FusedProduct::of(planner.gpu(), input, weight.part(0, n), n);
  if (fused)
    fused->other_weight =
        first.parts.size() == 1 ? weight.part(n, n) : first.parts[1].weight.matrix;
  if (fused && !inner.dropout && !first.has_bias() &&
      tuning::fused_gate_is_faster(fused->sizes, false) && fused->try_carry_adapters(first)) {
    fused->rider_input = reduce_input(planner, first, input);
    return fused->add(planner, [=](Launcher& at, DType dtype) {
      return hopper::GateEpilogue{inner.activation, at.write(hidden, dtype),
                                  at.write(product, dtype)};
    });
  }
  const Buffer room =
      product ? product : planner.temporary("product or slope", hidden.rows, 2 * n, hidden.dtype);
  apply_linear(planner, first, input, room);
  apply_gate(planner, inner, room, hidden);
}

void differentiate_gate(Planner& planner, LinearGradient& last, const Pointwise& inner,
                        const Buffer& product, const Buffer& hidden, const Buffer& grad_product) {
  const int64_t n = product.columns / 2;
  auto fused =
      FusedProduct::of(planner.gpu(), last.grad_output(), last.linear().weight().matrix, n);
  if (fused && !inner.dropout && tuning::fused_gate_is_faster(fused->sizes, true) &&
      fused->try_carry_adapters(last)) {
    return fused->add(planner, [=](Launcher& at, DType dtype) {
      return hopper::GateGradientEpilogue{inner.activation, at.read(product, dtype),
                                          at.write(hidden, dtype), at.write(grad_product, dtype)};
    });
  }
  const Buffer grad_hidden =
      hidden ? hidden : planner.temporary("hidden gradient", product.rows, n, product.dtype);
  last.pass_back(grad_hidden, false);
  add_gate_pass(planner, inner, product, hidden, grad_hidden, grad_product);
}

}  // namespace tileformer::layer
