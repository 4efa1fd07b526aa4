// The described layer, for Python: running it, and looking at its plans.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tileformer {

void bind_layer(py::module_& module);

}  // namespace tileformer
