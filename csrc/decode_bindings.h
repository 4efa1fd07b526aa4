// The Python bindings of the key-value cache's ops.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "ops/decode.h"

namespace tileformer {

inline void bind_decode(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<CacheLayer>(module, "CacheLayer")
      .def(py::init<Tensor, Tensor, Tensor, Tensor, MaybeTensor, int, bool>());
  module.def("append_kv", append_kv, without_gil);
  module.def("decode_attention", decode_attention, without_gil);
  module.def("dequantize_kv", dequantize_kv, without_gil);
  module.def("quantize_kv", quantize_kv, without_gil);
}

}  // namespace tileformer
