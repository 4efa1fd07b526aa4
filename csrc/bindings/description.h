// Reading the JSON of `_blocks/description.py`.
#pragma once

#include "layer/description.h"

namespace tileformer {

// Takes the GIL. It raises for what no plan can run.
layer::Description parse_description(const std::string& text);

}  // namespace tileformer
