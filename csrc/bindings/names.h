// Enumerations cross to Python as strings, so that it needs no extension to describe a layer.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "common/activation.h"
#include "common/norm_kind.h"
#include "layer/problem.h"

namespace tileformer {

// In the order of their values.
constexpr auto names_of(Activation /*tag*/) {
  return std::array{"identity", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu"};
}
constexpr auto names_of(NormKind /*tag*/) { return std::array{"layer", "rms", "none"}; }
constexpr auto names_of(layer::AttentionKind /*tag*/) {
  return std::array{"materialised", "portable", "hopper"};
}
constexpr auto names_of(layer::Part /*tag*/) { return std::array{"whole", "before", "after"}; }
constexpr auto names_of(layer::Allocation::Kind /*tag*/) {
  return std::array{"given", "spent", "result", "scratch"};
}

}  // namespace tileformer

namespace pybind11::detail {

template <class Enum>
struct NameCaster {
  PYBIND11_TYPE_CASTER(Enum, const_name("str"));
  static constexpr auto kNames = tileformer::names_of(Enum{});

  bool load(handle source, bool /*convert*/) {
    const auto text = source.cast<std::string_view>();
    const auto found = std::find(kNames.begin(), kNames.end(), text);
    TORCH_CHECK_VALUE(found != kNames.end(), "tileformer: '", text, "' is not one of ",
                      c10::ArrayRef<const char*>(kNames));
    value = static_cast<Enum>(found - kNames.begin());
    return true;
  }

  static handle cast(Enum value, return_value_policy /*policy*/, handle /*parent*/) {
    return str(kNames.at(static_cast<size_t>(value))).release();
  }
};

template <>
struct type_caster<tileformer::Activation> : NameCaster<tileformer::Activation> {};
template <>
struct type_caster<tileformer::NormKind> : NameCaster<tileformer::NormKind> {};
template <>
struct type_caster<tileformer::layer::AttentionKind>
    : NameCaster<tileformer::layer::AttentionKind> {};
template <>
struct type_caster<tileformer::layer::Part> : NameCaster<tileformer::layer::Part> {};
template <>
struct type_caster<tileformer::layer::Allocation::Kind>
    : NameCaster<tileformer::layer::Allocation::Kind> {};

}  // namespace pybind11::detail
