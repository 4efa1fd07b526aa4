// One pass of a described layer on tensors: checks them, finds its plan, and runs that.
#pragma once

#include <string_view>

#include "layer/problem.h"
#include "ops/masks.h"

namespace tileformer::layer {

// A description crosses as text, which a graph or autograd can hold. `parse` is asked once for
// each.
using DescriptionParser = Description (*)(const std::string& text);
void set_description_parser(DescriptionParser parse);
std::shared_ptr<const Description> described(std::string_view text);

// What a call has besides its tensors, and shares with the other layers of a stack.
struct Options {
  AttentionKind attention = AttentionKind::kMaterialised;
  bool causal = false;
  bool true_keeps = false;  // what True means in a bool mask
  MaybeDtype autocast_dtype;
  int64_t longest = 0;  // of the sequences, for packed tokens
};

struct Arguments {
  std::shared_ptr<const Description> description;
  at::TensorList tensors;
  MaybeMasks masks;
  // For packed tokens, which are [1, tokens, width]: int32, [batch + 1]. Materialised attention
  // also needs a mask that hides what lies past each sequence's end.
  MaybeTensor starts;
  MaybeTensor seed;
  Options options;
};

struct Forwarded {
  Tensor output;
  Tensor saved;      // bytes; absent unless they were asked for
  bool saves_input;  // whether the backward needs the input beside them
};

// `input` has three axes.
Forwarded forward(const Tensor& input, const Arguments& arguments, bool saves);

// By Tag, and absent unless wanted. `input` may be absent, unless it was to be saved.
using Gradients = std::array<Tensor, kTagCount>;
Gradients backward(const Tensor& grad_output, const Tensor& input, ScalarType input_dtype,
                   const Tensor& saved, const Arguments& arguments, Wanted wanted);

}  // namespace tileformer::layer
