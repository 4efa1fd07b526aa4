#include "ops/layer/call.h"

#include <cmath>

#include "ops/narrow_feed_forward.h"
#include "ops/norm.h"

namespace tileformer::layer {
namespace {

constexpr std::array<const char*, kParameterCount> kNames{"self_attn.in_proj_weight",
                                                          "self_attn.in_proj_bias",
                                                          "self_attn.out_proj.weight",
                                                          "self_attn.out_proj.bias",
                                                          "linear1.weight",
                                                          "linear1.bias",
                                                          "linear2.weight",
                                                          "linear2.bias",
                                                          "norm1.weight",
                                                          "norm1.bias",
                                                          "norm2.weight",
                                                          "norm2.bias"};

AttentionSetting attention_setting(const Tensor& tokens, const MaybeMasks& masks,
                                   const Tensor& starts, const Tensor& seed,
                                   const Options& options) {
  TORCH_CHECK(tokens.dim() == 3 && options.heads > 0 && tokens.size(2) % options.heads == 0,
              "tileformer: an input of shape ", tokens.sizes(), " cannot be split into ",
              options.heads, " heads");
  const bool packed = starts.defined();
  const int64_t batch = packed ? starts.numel() - 1 : tokens.size(options.batch_first ? 0 : 1);
  const int64_t length = packed ? options.longest : tokens.size(options.batch_first ? 1 : 0);
  const int64_t head_size = tokens.size(2) / options.heads;
  return {{.kind = options.attention,
           .scale = 1 / std::sqrt(static_cast<double>(head_size)),
           .dropout = options.dropout[static_cast<size_t>(DropoutSite::kAttention)],
           .causal = options.causal},
          masks,
          seed,
          {batch, options.heads, length, length},
          starts};
}

// Autocast runs norms in float32, and a sum takes the wider of its terms' types.
ScalarType stream_dtype_for(ScalarType tokens, const Options& options) {
  if (!options.autocast_dtype) return tokens;
  return options.norm_first ? at::promoteTypes(tokens, *options.autocast_dtype) : at::kFloat;
}

}  // namespace

Call::Call(const Tensor& tokens, const Arguments& arguments, const Options& options)
    : options_(options),
      seed_(dense(arguments.seed)),
      starts_(dense(arguments.starts)),
      attention_(attention_setting(tokens, arguments.masks, starts_, seed_, options)),
      branch_dtype_(options.autocast_dtype.value_or(tokens.scalar_type())),
      stream_dtype_(stream_dtype_for(tokens.scalar_type(), options)),
      tokens_(row_count(tokens)) {
  for (int i = 0; i < kParameterCount; ++i) parameters_.at(i) = dense(arguments.parameters.at(i));
  check(tokens);
  if (branch_dtype_ == at::kFloat) {  // such GEMMs take no other bias, and autocast allows any
    for (const Parameter weight : kWeights) {
      Tensor& bias = parameters_.at(weight + 1);
      if (bias.defined() && bias.scalar_type() != at::kFloat) bias = bias.to(at::kFloat);
    }
  }
  narrow_ = is_narrow(branch_dtype_, tokens_, tokens.size(2), parameter(kUpWeight).size(0));
}

void Call::check(const Tensor& input) const {
  for (const Parameter weight : kWeights) {
    TORCH_CHECK(parameter(weight).defined(), "tileformer: ", kNames.at(weight), " is None");
  }
  const int64_t width = input.size(2);
  const int64_t hidden = parameter(kUpWeight).size(0);
  const auto check_linear = [&](Parameter weight, int64_t outputs, int64_t inputs) {
    check_shape(parameter(weight), kNames.at(weight), {outputs, inputs});
    check_shape(parameters_.at(weight + 1), kNames.at(weight + 1), {outputs});
  };
  check_linear(kInWeight, 3 * width, width);
  check_linear(kOutWeight, width, width);
  check_linear(kUpWeight, hidden, width);
  check_linear(kDownWeight, width, hidden);
  for (int i = 0; i < kParameterCount; ++i) {
    const bool of_norm = i >= kNorm1Weight;
    check_device(parameters_.at(i), kNames.at(i));
    if (of_norm) check_shape(parameters_.at(i), kNames.at(i), {width});
    if (options_.autocast_dtype) continue;
    (of_norm ? check_norm_dtype : check_dtype)(parameters_.at(i), kNames.at(i),
                                               input.scalar_type());
  }
}

}  // namespace tileformer::layer
