// What a norm does before its weight and bias.
#pragma once

#include <cstdint>

namespace tileformer {

// An RMS norm takes the mean for 0. "None" also takes the deviation for 1.
enum class NormKind : uint8_t { kLayer, kRms, kNone };

}  // namespace tileformer
