// What the layer's forward and backward both work out from their arguments.
#pragma once

#include "ops/fused_projections.h"
#include "ops/layer/layer.h"
#include "ops/split_gemm.h"

namespace tileformer::layer {

inline constexpr std::array kWeights{kInWeight, kOutWeight, kUpWeight, kDownWeight};

using Weights = std::array<Weight, kWeights.size()>;  // in the branch's dtype

constexpr Saved cast_of(Parameter weight) { return static_cast<Saved>(weight / 2); }

// Where each of the two norms finds its tensors.
struct NormSlots {
  Parameter weight;
  Parameter bias;
  Saved input;
  Saved statistics;
  int index;
};

constexpr NormSlots kNorm1{kNorm1Weight, kNorm1Bias, kNorm1Input, kNorm1Statistics, 0};
constexpr NormSlots kNorm2{kNorm2Weight, kNorm2Bias, kNorm2Input, kNorm2Statistics, 1};

// How a block's last GEMM joins the residual stream.
struct BranchEnd {
  Parameter bias;
  DropoutSite site;
};

constexpr BranchEnd kAttentionEnd{kOutBias, DropoutSite::kAttentionOutput};
constexpr BranchEnd kFeedForwardEnd{kDownBias, DropoutSite::kFeedForwardOutput};

class Call {
 public:
  // `tokens` is the input, or the output's gradient. It raises unless the parameters fit them and
  // each other. The arguments and options must outlive the call.
  Call(const Tensor& tokens, const Arguments& arguments, const Options& options);

  const Options& options() const { return options_; }
  const Tensor& parameter(Parameter index) const { return parameters_.at(index); }
  const AttentionSetting& attention() const { return attention_; }
  const Tensor& starts() const { return starts_; }  // absent unless the tokens are packed
  int64_t tokens() const { return tokens_; }
  bool tiled() const { return options_.attention != AttentionKind::kMaterialised; }
  bool narrow() const { return narrow_; }  // the feed-forward block stays on chip

  // Of the GEMMs' operands, and of the residual stream.
  ScalarType branch_dtype() const { return branch_dtype_; }
  ScalarType stream_dtype() const { return stream_dtype_; }
  bool mixed() const { return branch_dtype_ != stream_dtype_; }

  Dropout dropout(DropoutSite site) const {
    return dropout_at(site, options_.dropout.at(static_cast<size_t>(site)), seed_);
  }

  // See `split_weights`. A narrow block splits its own.
  c10::DataPtr split(Weights& weights, Product product) const {
    return split_weights(std::span(weights).first(narrow_ ? 2 : weights.size()), product, tokens_);
  }

  ActivationStep activation_step() const {
    return {parameter(kUpBias), options_.activation, dropout(DropoutSite::kActivation)};
  }

 private:
  void check(const Tensor& input) const;

  const Options& options_;
  std::array<Tensor, kParameterCount> parameters_;
  Tensor seed_;
  Tensor starts_;
  AttentionSetting attention_;
  ScalarType branch_dtype_;
  ScalarType stream_dtype_;
  int64_t tokens_;
  bool narrow_ = false;
};

}  // namespace tileformer::layer
