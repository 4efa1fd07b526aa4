// From run-time values to template arguments: each function calls `body` with values whose types
// carry the choice.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/dtype.h"
#include "common/launch.h"

namespace tileformer {

template <class Body>
void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class Body>
void with_half_type(DType dtype, Body body) {
  require(dtype != DType::kFloat32, "this kernel serves bfloat16 and float16 only");
  dtype == DType::kBFloat16 ? body(__nv_bfloat16{}) : body(__half{});
}

template <class Body>
void with_type(DType dtype, Body body) {
  dtype == DType::kFloat32 ? body(float{}) : with_half_type(dtype, body);
}

// The pairs of mixed precision: `wide` is either float32 or the same as `narrow`.
template <class Body>
void with_type_pair(DType narrow, DType wide, Body body) {
  require(wide == narrow || wide == DType::kFloat32, "bfloat16 and float16 cannot be mixed");
  with_type(narrow, [&](auto element) {
    wide == narrow ? body(element, element) : body(element, float{});
  });
}

}  // namespace tileformer
