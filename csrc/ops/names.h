// What Python calls the values of an enumeration, in their order.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "common/activation.h"
#include "ops/attention_setting.h"

namespace tileformer {

constexpr auto names_of(Activation /*tag*/) {
  return std::array{"identity", "relu", "gelu", "gelu_tanh", "silu"};
}

constexpr auto names_of(AttentionKind /*tag*/) {
  return std::array{"materialised", "portable", "hopper"};
}

constexpr auto names_of(DropoutSite /*tag*/) {
  return std::array{"attention", "attention_output", "activation", "feed_forward_output"};
}

template <class Enum>
Enum named(std::string_view name) {
  constexpr auto kNames = names_of(Enum{});
  const auto found = std::find(kNames.begin(), kNames.end(), name);
  TORCH_CHECK_VALUE(found != kNames.end(), "tileformer: '", name, "' is not one of ",
                    c10::ArrayRef<const char*>(kNames));
  return static_cast<Enum>(found - kNames.begin());
}

}  // namespace tileformer
