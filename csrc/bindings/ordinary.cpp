#include "bindings/ordinary.h"

#include <ATen/Context.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/python_variable.h>

namespace tileformer {
namespace {

bool is_plain(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool has_kernels(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

bool is_watched() {
  constexpr c10::DispatchKeySet kWatchers{c10::DispatchKey::Tracer, c10::DispatchKey::PreDispatch,
                                          c10::DispatchKey::FuncTorchDynamicLayerFrontMode};
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers) ||
         c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
         at::impl::torch_function_mode_enabled() ||
         torch::autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

}  // namespace

bool is_ordinary(py::handle input, const py::iterable& others) {
  if (!is_plain(input) || is_watched() || !at::globalContext().userEnabledFlashSDP()) return false;
  for (const py::handle other : others) {
    if (!other.is_none() && !is_plain(other)) return false;
  }
  const at::Tensor& tensor = THPVariable_Unpack(input.ptr());
  return tensor.is_cuda() && has_kernels(tensor.scalar_type()) &&
         has_kernels(at::autocast::get_autocast_dtype(at::kCUDA));
}

}  // namespace tileformer
