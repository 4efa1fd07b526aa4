// The Python bindings. `_C.pyi` repeats them with types.
#include <torch/csrc/utils/pybind.h>

#include "decode_bindings.h"
#include "kernels/attention/hopper/hopper.h"
#include "kernels/attention/portable/float32/float32.h"
#include "ops/activation.h"
#include "ops/attention.h"
#include "ops/gemm.h"
#include "ops/gradients.h"
#include "ops/layer/compiled.h"
#include "ops/layer/layer.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/packing.h"
#include "ops/softmax.h"
#include "ops/transform.h"

namespace tileformer {
namespace {

void bind_options(py::module_& module) {
  module.attr("LARGEST_TILED_HEAD") = kLargestTiledHead;
  module.attr("LARGEST_HOPPER_HEAD") = hopper::kLargestHead;
  module.attr("LARGEST_FLOAT32_HEAD") = portable::float32::kLargestHead;
  py::enum_<Activation>(module, "Activation")
      .value("identity", Activation::kIdentity)
      .value("relu", Activation::kRelu)
      .value("gelu", Activation::kGeluErf)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("silu", Activation::kSilu);
  py::enum_<AttentionKind>(module, "AttentionKind")
      .value("materialised", AttentionKind::kMaterialised)
      .value("portable", AttentionKind::kPortable)
      .value("hopper", AttentionKind::kHopper);
  py::enum_<DropoutSite>(module, "DropoutSite")
      .value("attention", DropoutSite::kAttention)
      .value("attention_output", DropoutSite::kAttentionOutput)
      .value("activation", DropoutSite::kActivation)
      .value("feed_forward_output", DropoutSite::kFeedForwardOutput);
  py::class_<AttentionOptions>(module, "AttentionOptions")
      .def(py::init<AttentionKind, double, double, bool, bool>());
  py::class_<layer::Options>(module, "LayerOptions")
      .def(py::init<int64_t, int64_t, bool, bool, bool, bool, Activation, AttentionKind,
                    std::array<double, 2>, std::array<double, 4>, std::optional<ScalarType>>());
  py::class_<PackingPlan>(module, "PackingPlan")
      .def_readonly("ranks", &PackingPlan::ranks)
      .def_readonly("order", &PackingPlan::order)
      .def_readonly("starts", &PackingPlan::starts)
      .def_readonly("tokens", &PackingPlan::tokens)
      .def_readonly("longest", &PackingPlan::longest)
      .def_readonly("biased", &PackingPlan::biased)
      .def_readonly("moved", &PackingPlan::moved);
}

void bind_ops(py::module_& module) {
  // A launch blocks while the GPU's queue is full, and other Python threads should run meanwhile.
  const auto bind = [&](const char* name, auto function) {
    module.def(name, function, py::call_guard<py::gil_scoped_release>());
  };
  bind("activation_forward", activation_forward);
  bind("activation_backward", activation_backward);
  bind("attention_forward", attention_forward);
  bind("attention_backward", attention_backward);
  bind("batched_product", batched_product);
  bind("draw_seed", draw_seed);
  bind("encoder_layer", layer::apply);
  bind("encoder_layer_forward", layer::compiled_forward);
  bind("encoder_layer_backward", layer::compiled_backward);
  bind("layer_norm_forward", layer_norm_forward);
  bind("layer_norm_backward", layer_norm_backward);
  bind("linear_forward", linear_forward);
  bind("linear_backward", linear_backward);
  bind("mask_gradient", mask_gradient);
  bind("narrow_gate_words", layer::narrow_gate_words);
  bind("pack_tokens", pack_tokens);
  bind("plan_packing", plan_packing);
  bind("refuse_double_backward", refuse_double_backward);
  bind("softmax_forward", softmax_forward);
  bind("softmax_backward", softmax_backward);
  bind("to_heads", to_heads);
  bind("to_tokens", to_tokens);
  bind("token_sums", token_sums);
  bind("unpack_tokens", unpack_tokens);
}

}  // namespace
}  // namespace tileformer

PYBIND11_MODULE(_C, module) {
  tileformer::bind_options(module);
  tileformer::bind_ops(module);
  tileformer::bind_decode(module);
}
