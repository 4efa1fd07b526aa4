// The Python bindings. `_C.pyi` repeats them with types.
#include <pybind11/functional.h>

#include "bindings/fingerprint.h"
#include "bindings/layer.h"
#include "bindings/names.h"
#include "bindings/ordinary.h"
#include "kernels/attention/portable/float32/float32.h"
#include "ops/activation.h"
#include "ops/decode.h"
#include "ops/gradients.h"
#include "ops/nodes.h"
#include "ops/packing.h"
#include "ops/product.h"
#include "ops/transform.h"

namespace tileformer {
namespace {

void bind_options(py::module_& module) {
  module.attr("LARGEST_TILED_HEAD") = kLargestTiledHead;
  module.attr("LARGEST_FLOAT32_HEAD") = portable::float32::kLargestHead;
  py::class_<AttentionOptions>(module, "AttentionOptions")
      .def(py::init<layer::AttentionKind, double, double, bool, int64_t, int64_t, bool, double,
                    int64_t, int64_t>())
      .def_readonly("scale", &AttentionOptions::scale)
      .def_readonly("dropout", &AttentionOptions::dropout)
      .def_readonly("true_keeps", &AttentionOptions::true_keeps)
      .def_readonly("left", &AttentionOptions::left)
      .def_readonly("right", &AttentionOptions::right)
      .def_readonly("aligns_last", &AttentionOptions::aligns_last)
      .def_readonly("softcap", &AttentionOptions::softcap)
      .def_readonly("longest_query", &AttentionOptions::longest_query)
      .def_readonly("longest_key", &AttentionOptions::longest_key);
  py::class_<CacheLayer>(module, "CacheLayer")
      .def(py::init<Tensor, Tensor, Tensor, Tensor, MaybeTensor, int, bool, bool>());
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
  bind("attend_cache", attend_cache);
  bind("attention", attention);
  bind("attention_forward", attention_forward);
  bind("attention_backward", attention_backward);
  bind("attention_weights", attention_weights);
  bind("batched_product", batched_product);
  bind("decode_attention", decode_attention);
  bind("dequantize_kv", dequantize_kv);
  bind("draw_seed", draw_seed);
  bind("fill_allocations", fill_allocations);
  bind("linear", linear);
  bind("linear_forward", linear_forward);
  bind("linear_backward", linear_backward);
  bind("norm_forward", norm_forward);
  bind("norm_backward", norm_backward);
  bind("pack_tokens", pack_tokens);
  bind("plan_packing", plan_packing);
  bind("quantize_kv", quantize_kv);
  bind("row_norm", row_norm);
  bind("softmax", tileformer::softmax);
  bind("softmax_forward", softmax_forward);
  bind("softmax_backward", softmax_backward);
  bind("to_heads",
       [](const Tensor& by_token, int64_t heads, int64_t parts, const MaybeTensor& bias) {
         return to_heads(by_token, heads, parts, bias, /*batch_first=*/true);
       });
  bind("to_tokens", [](const Tensor& by_head) { return to_tokens(by_head, /*batch_first=*/true); });
  bind("token_sums", token_sums);
  bind("unpack_tokens", unpack_tokens);
  module.def(
      "set_op_references",
      [](OpReferences::NormBackward layer_norm, OpReferences::NormBackward rms_norm,
         decltype(OpReferences::linear) linear, decltype(OpReferences::attention) attention) {
        immortal<OpReferences>() = {std::move(layer_norm), std::move(rms_norm), std::move(linear),
                                    std::move(attention)};
      });
}

}  // namespace
}  // namespace tileformer

PYBIND11_MODULE(_C, module) {
  tileformer::bind_options(module);
  tileformer::bind_ops(module);
  tileformer::bind_layer(module);
  module.def("fingerprint", tileformer::fingerprint);
  module.def("is_ordinary", tileformer::is_ordinary);
  module.def("tensor_names", tileformer::tensor_names);
}
