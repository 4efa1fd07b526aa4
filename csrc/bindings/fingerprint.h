// A cheap way to see that a module is as it was when it was last read.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace tileformer {

// Returns a hash, and the tensors of the module and of all below it. The hash changes with anything
// that a reader looks at: a class or any of its bases, a hook, a plain attribute's value, any other
// attribute's identity, or a tensor's type, layout or shape. It is None if Python cannot tell
// whether a class has changed.
py::tuple fingerprint(py::handle module);

// Those tensors' names, as in `state_dict`.
py::list tensor_names(py::handle module);

}  // namespace tileformer
