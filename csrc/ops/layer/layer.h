// The whole encoder layer as one op.
#pragma once

#include <array>
#include <functional>
#include <tuple>
#include <vector>

#include "common/activation.h"
#include "ops/attention_setting.h"

namespace tileformer::layer {

// In the order of the module's parameters. Any bias and any norm weight may be absent.
enum Parameter : uint8_t {
  kInWeight,
  kInBias,
  kOutWeight,
  kOutBias,
  kUpWeight,
  kUpBias,
  kDownWeight,
  kDownBias,
  kNorm1Weight,
  kNorm1Bias,
  kNorm2Weight,
  kNorm2Bias,
  kParameterCount
};

// The tensors that can take a gradient: the parameters, and then these.
enum Differentiable : uint8_t { kInput = kParameterCount, kMasks, kDifferentiableCount };

// What the forward keeps for the backward. With `save_memory` it leaves some of these out.
enum Saved : uint8_t {
  kCastInWeight,  // these four are absent where the GEMM took the parameter itself
  kCastOutWeight,
  kCastUpWeight,
  kCastDownWeight,
  kAttentionInput,
  kQkv,
  kContext,  // these three are an Attended
  kSoftmax,
  kDroppedProbs,
  kFeedForwardInput,
  kActivationTrace,  // see Activated; or a narrow block's gates
  kHidden,           // absent for a narrow block
  kNorm1Input,
  kNorm1Statistics,
  kNorm2Input,
  kNorm2Statistics,
  kSavedCount
};

struct Options {
  int64_t heads = 1;
  int64_t longest = 0;  // of the sequences, for packed tokens
  bool batch_first = false;
  bool norm_first = false;
  bool causal = false;
  bool save_memory = false;
  Activation activation = Activation::kRelu;
  AttentionKind attention = AttentionKind::kMaterialised;
  std::array<double, 2> eps{};
  std::array<double, 4> dropout{};  // by DropoutSite
  std::optional<ScalarType> autocast_dtype;
};

using MaybeParameters = std::array<MaybeTensor, kParameterCount>;
using SavedTensors = std::array<Tensor, kSavedCount>;
using Wanted = std::array<bool, kDifferentiableCount>;
using Gradients = std::array<Tensor, kDifferentiableCount>;

struct Arguments {
  MaybeParameters parameters;
  MaybeMasks masks;
  // For packed tokens, which are [1, tokens, width]: int32, [batch + 1]. Positions in the masks
  // then count within each sequence. Materialised attention needs a mask that hides the rest.
  MaybeTensor starts;
  MaybeTensor seed;
};

// `input` has three axes. Nothing is saved unless `save`.
std::tuple<Tensor, SavedTensors> forward(const Tensor& input, const Arguments& arguments,
                                         const Options& options, bool save);

// The masks' gradient is [batch, heads, queries, keys]. It may overwrite a saved tensor of which it
// is the sole owner.
Gradients backward(const Tensor& grad_output, const Arguments& arguments, const Options& options,
                   SavedTensors saved, const Wanted& wanted);

// The forward, with a fresh seed if it has dropout; recorded by autograd if `differentiable`.
Tensor apply(const Tensor& input, MaybeParameters parameters, MaybeMasks masks, MaybeTensor starts,
             const Options& options, bool differentiable);

// For a gradient that the kernels cannot take: see `kernels_take`. It gets the saved input, the
// parameters and masks, which of the input and those are wanted, `starts`, the seed and the
// options.
using ReferenceBackward = std::function<std::vector<MaybeTensor>(
    const Tensor& grad_output, const Tensor& input, const std::vector<MaybeTensor>& tensors,
    const std::vector<bool>& wanted, const MaybeTensor& starts, const MaybeTensor& seed,
    const Options& options)>;

void set_reference_backward(ReferenceBackward backward);

// The words of ReLU gates for each token, if such a feed-forward block is narrow; otherwise 0.
int64_t narrow_gate_words(at::Device device, ScalarType dtype, int64_t tokens, int64_t width,
                          int64_t hidden);

}  // namespace tileformer::layer
