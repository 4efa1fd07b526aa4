// The usual answer to all that `choose` asks of PyTorch, in one call.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tileformer {

// True only if the kernels can take these tensors, and no mode, transform or tracer is active.
// False says nothing: Python then looks for the reason. `others` may hold None.
bool is_ordinary(py::handle input, const py::iterable& others);

}  // namespace tileformer
