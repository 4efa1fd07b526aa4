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
  std::array<bool, kSideCount> causal{};
  bool true_keeps = false;  // what True means in a bool mask
  MaybeDtype autocast_dtype;
  bool returns_keys = false;                  // see Problem
  std::array<int32_t, kSideCount> longest{};  // of the sequences, for packed tokens
};

// By their tags, from kFirstMask on.
using Extras = std::array<MaybeTensor, kExtraCount>;

// For packed tokens, which are [1, tokens, width]: int32, [batch + 1]. Materialised attention also
// needs a mask that hides what lies past each sequence's end.
using Starts = std::array<MaybeTensor, kSideCount>;

struct Arguments {
  std::shared_ptr<const Description> description;
  at::TensorList tensors;
  Extras extras;
  Starts starts;
  MaybeTensor seed;
  Options options;
  Part part = Part::kWhole;
  std::optional<int64_t> held_tokens;  // of a memory whose keys are given in its place

  const MaybeTensor& extra(int tag) const { return extras.at(tag - kFirstMask); }
};

struct Forwarded {
  std::vector<Tensor> results;  // the output, and any keys in the blocks' order
  Tensor saved;                 // bytes; absent unless they were asked for
  bool saves_input;             // whether the backward needs the input beside them
};

// `input` has three axes.
Forwarded forward(const Tensor& input, const Arguments& arguments, bool saves);

// By Tag, and absent unless wanted. `grads` are those of the results, and the keys' may be absent.
// So may `input`, unless it was to be saved.
using Gradients = std::array<Tensor, kTagCount>;
Gradients backward(at::TensorList grads, const Tensor& input, ScalarType input_dtype,
                   const Tensor& saved, const Arguments& arguments, Wanted wanted);

}  // namespace tileformer::layer
