// The Python bindings. `_C.pyi` repeats them with types.
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "kernels/attention/hopper/hopper.h"
#include "kernels/attention/portable/float32/float32.h"
#include "ops/activation.h"
#include "ops/attention.h"
#include "ops/decode.h"
#include "ops/gemm.h"
#include "ops/gradients.h"
#include "ops/layer/layer.h"
#include "ops/linear.h"
#include "ops/names.h"
#include "ops/norm.h"
#include "ops/packing.h"
#include "ops/softmax.h"
#include "ops/transform.h"

// Enumerations cross as strings, so that Python needs no extension to describe a layer.
namespace pybind11::detail {

template <class Enum>
struct NameCaster {
  PYBIND11_TYPE_CASTER(Enum, const_name("str"));

  bool load(handle name, bool /*convert*/) {
    value = tileformer::named<Enum>(name.cast<std::string_view>());
    return true;
  }

  static handle cast(Enum value, return_value_policy /*policy*/, handle /*parent*/) {
    return str(names_of(value).at(static_cast<size_t>(value))).release();
  }
};

template <>
struct type_caster<tileformer::Activation> : NameCaster<tileformer::Activation> {};
template <>
struct type_caster<tileformer::AttentionKind> : NameCaster<tileformer::AttentionKind> {};
template <>
struct type_caster<tileformer::DropoutSite> : NameCaster<tileformer::DropoutSite> {};

}  // namespace pybind11::detail

namespace tileformer {
namespace {

void bind_options(py::module_& module) {
  module.attr("LARGEST_TILED_HEAD") = kLargestTiledHead;
  module.attr("LARGEST_HOPPER_HEAD") = hopper::kLargestHead;
  module.attr("LARGEST_FLOAT32_HEAD") = portable::float32::kLargestHead;
  py::class_<AttentionOptions>(module, "AttentionOptions")
      .def(py::init<AttentionKind, double, double, bool, bool>());
  py::class_<layer::Options>(module, "LayerOptions")
      .def(py::init<int64_t, int64_t, bool, bool, bool, bool, Activation, AttentionKind,
                    std::array<double, 2>, std::array<double, 4>, std::optional<ScalarType>>())
      .def_readonly("heads", &layer::Options::heads)
      .def_readonly("longest", &layer::Options::longest)
      .def_readonly("batch_first", &layer::Options::batch_first)
      .def_readonly("norm_first", &layer::Options::norm_first)
      .def_readonly("causal", &layer::Options::causal)
      .def_readonly("activation", &layer::Options::activation)
      .def_readonly("eps", &layer::Options::eps)
      .def_readonly("dropout", &layer::Options::dropout)
      .def_readonly("autocast_dtype", &layer::Options::autocast_dtype);
  py::class_<CacheLayer>(module, "CacheLayer")
      .def(py::init<Tensor, Tensor, Tensor, Tensor, MaybeTensor, int, bool>());
  py::class_<PackingPlan>(module, "PackingPlan")
      .def_readonly("ranks", &PackingPlan::ranks)
      .def_readonly("first_rows", &PackingPlan::first_rows)
      .def_readonly("order", &PackingPlan::order)
      .def_readonly("starts", &PackingPlan::starts)
      .def_readonly("tokens", &PackingPlan::tokens)
      .def_readonly("shortest", &PackingPlan::shortest)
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
  bind("append_kv", append_kv);
  bind("as_input", as_input);
  bind("attention_forward", attention_forward);
  bind("attention_backward", attention_backward);
  bind("batched_product", batched_product);
  bind("decode_attention", decode_attention);
  bind("dequantize_kv", dequantize_kv);
  bind("draw_seed", draw_seed);
  bind("encoder_layer", layer::apply);
  bind("fill_allocations", fill_allocations);
  bind("layer_norm_forward", layer_norm_forward);
  bind("layer_norm_backward", layer_norm_backward);
  bind("linear_forward", linear_forward);
  bind("linear_backward", linear_backward);
  bind("mask_gradient", mask_gradient);
  bind("narrow_gate_words", layer::narrow_gate_words);
  bind("pack_tokens", pack_tokens);
  bind("plan_packing", plan_packing);
  bind("quantize_kv", quantize_kv);
  bind("set_reference_backward", layer::set_reference_backward);
  bind("softmax_forward", softmax_forward);
  bind("softmax_backward", softmax_backward);
  bind("to_heads",
       [](const Tensor& by_token, int64_t heads, int64_t parts, const MaybeTensor& bias) {
         return to_heads(by_token, heads, parts, bias, /*batch_first=*/true);
       });
  bind("to_tokens", [](const Tensor& by_head) { return to_tokens(by_head, /*batch_first=*/true); });
  bind("token_sums", token_sums);
  bind("unpack_tokens", unpack_tokens);
}

}  // namespace
}  // namespace tileformer

PYBIND11_MODULE(_C, module) {
  tileformer::bind_options(module);
  tileformer::bind_ops(module);
}
