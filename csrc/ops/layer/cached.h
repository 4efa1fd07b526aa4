// A layer on new tokens, whose earlier keys are in a cache. `_blocks/cached.py` says what each
// takes.
#pragma once

#include "ops/decode.h"
#include "ops/layer/call.h"

namespace tileformer::layer {

struct HeldMemory {
  Tensor keys;  // [batch, key heads, tokens, size]
  Tensor values;
  MaybeTensor padding;
  MaybeTensor general;
  bool true_keeps;
  AttentionKind attention;
};

std::tuple<Tensor, Tensor, Tensor> project_layer(const Tensor& input, std::string_view description,
                                                 const std::vector<Tensor>& tensors,
                                                 const MaybeTensor& cos, const MaybeTensor& sin,
                                                 MaybeDtype autocast);

// In these two, `memory` is null for a layer without cross-attention.
Tensor finish_layer(const Tensor& input, std::string_view description,
                    const std::vector<Tensor>& tensors, const Tensor& context,
                    const HeldMemory* memory, MaybeDtype autocast);

Tensor step_layer(const Tensor& input, std::string_view description,
                  const std::vector<Tensor>& tensors, const MaybeTensor& cos,
                  const MaybeTensor& sin, const CacheLayer& cache, const MaybeTensor& bias,
                  const HeldMemory* memory, MaybeDtype autocast);

}  // namespace tileformer::layer
