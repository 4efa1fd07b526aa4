// The activations that kernels can fuse.
#pragma once

#include <cstdint>

namespace tileformer {

enum class Activation : uint8_t { kIdentity, kRelu, kGeluErf, kGeluTanh, kSilu, kQuickGelu };

}  // namespace tileformer
