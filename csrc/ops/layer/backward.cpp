// The forward's steps in reverse. A step is skipped when nothing before it wants a gradient, and
// the gradient that flows on is then absent.
#include <algorithm>

#include "ops/activation.h"
#include "ops/layer/call.h"
#include "ops/linear.h"
#include "ops/materialised_attention.h"
#include "ops/narrow_feed_forward.h"
#include "ops/norm.h"
#include "ops/tiled_attention.h"
#include "ops/transform.h"

namespace tileformer::layer {
namespace {

class Backward {
 public:
  Backward(const Call& call, const std::array<MaybeTensor, kSavedCount>& saved,
           const Wanted& wanted)
      : call_(call), saved_(saved), wanted_(wanted) {
    const bool norm_first = call.options().norm_first;
    const bool norm1 = wants({kNorm1Weight, kNorm1Bias});
    const bool norm2 = wants({kNorm2Weight, kNorm2Bias});
    through_attention_ = wants({kInput}) || (norm_first && norm1);
    into_attention_ = through_attention_ || wants({kInWeight, kInBias, kMasks});
    through_feed_forward_ =
        into_attention_ || wants({kOutWeight, kOutBias}) || (norm_first ? norm2 : norm1);
  }

  Gradients run(const Tensor& grad_output) {
    call_.options().norm_first ? pre_norm(grad_output) : post_norm(grad_output);
    vectors_.finish();
    return std::move(gradients_);
  }

 private:
  // The gradients of the two terms of a residual sum.
  struct Fork {
    Tensor stream;
    Tensor branch;
  };

  // The stream's gradient is summed in place by each block's last GEMM, after which the branch's
  // is no longer needed; so the two can be one tensor.
  void post_norm(const Tensor& grad_output) {
    Fork fork = norm_after_branch(kNorm2, kFeedForwardEnd, grad_output, {});
    const Tensor grad_middle = feed_forward(fork.branch, fork.stream);
    if (!through_feed_forward_) return;
    fork = norm_after_branch(kNorm1, kAttentionEnd, grad_middle, {});
    gradients_[kInput] = attention(fork.branch, fork.stream);
  }

  void pre_norm(const Tensor& grad_output) {
    const Tensor grad_normalised = feed_forward(last_branch(grad_output), {});
    if (!through_feed_forward_) return;
    const Fork fork = norm_after_branch(kNorm2, kAttentionEnd, grad_normalised, grad_output);
    const Tensor grad_first = attention(fork.branch, {});
    if (!through_attention_) return;
    if (wanted_[kInput]) gradients_[kInput] = allocate(grad_output.sizes(), call_.stream_dtype());
    norm(kNorm1, {.grad_y = grad_first, .grad_skip = fork.stream}, {.z = gradients_[kInput]});
  }

  Tensor last_branch(const Tensor& grad_output) {
    const Elementwise end{.dropout = call_.dropout(kFeedForwardEnd.site)};
    const Tensor grad = separate_branch(grad_output, end.dropout);
    differentiate_elementwise(end, grad_output, grad, gradient_of(kFeedForwardEnd.bias), vectors_);
    return grad.defined() ? grad : grad_output;
  }

  Fork norm_after_branch(const NormSlots& slots, BranchEnd end, const Tensor& grad_y,
                         const Tensor& grad_skip) {
    const Dropout dropout = call_.dropout(end.site);
    const Tensor stream = allocate(grad_y.sizes(), call_.stream_dtype());
    const Tensor branch = separate_branch(stream, dropout);
    norm(slots, {.grad_y = grad_y, .grad_skip = grad_skip, .dropout = dropout},
         {.z = stream, .branch = branch, .branch_bias = gradient_of(end.bias)});
    return {stream, branch.defined() ? branch : stream};
  }

  // Room for a branch's gradient; absent where it equals the stream's.
  Tensor separate_branch(const Tensor& stream, const Dropout& dropout) const {
    if (!dropout.active() && call_.branch_dtype() == call_.stream_dtype()) return {};
    return allocate(stream.sizes(), call_.branch_dtype());
  }

  void norm(const NormSlots& slots, NormGradientInputs inputs, NormGradients gradients) {
    inputs.z = saved(slots.input);
    inputs.statistics = saved(slots.statistics);
    inputs.weight = call_.parameter(slots.weight);
    gradients.weight = gradient_of(slots.weight);
    gradients.bias = gradient_of(slots.bias);
    differentiate_norm(inputs, gradients, vectors_);
  }

  Tensor feed_forward(const Tensor& grad_branch, const Tensor& grad_stream) {
    const Tensor hidden = saved(kHidden);
    if (!hidden.defined()) return narrow_block(grad_branch, grad_stream);
    differentiate_weight(kDownWeight, grad_branch, hidden);
    if (!through_feed_forward_ && !wants({kUpWeight, kUpBias})) return {};

    const Tensor grad =
        differentiate_activation(grad_branch, operand(kDownWeight), call_.activation_step(),
                                 {hidden, saved(kActivationTrace)}, gradient_of(kUpBias), vectors_);
    differentiate_weight(kUpWeight, grad, saved(kFeedForwardInput));
    if (!through_feed_forward_) return {};
    return project_gradient(grad, operand(kUpWeight), grad_stream);
  }

  Tensor narrow_block(const Tensor& grad_branch, const Tensor& grad_stream) {
    NarrowGradients gradients{.add_to_input = grad_stream.defined(),
                              .up_weight = gradient_of(kUpWeight),
                              .up_bias = gradient_of(kUpBias),
                              .down_weight = gradient_of(kDownWeight)};
    if (through_feed_forward_) {
      gradients.input =
          grad_stream.defined() ? grad_stream : allocate(grad_branch.sizes(), call_.branch_dtype());
    }
    differentiate_narrow_feed_forward(
        {saved(kFeedForwardInput), operand(kUpWeight), operand(kDownWeight),
         call_.activation_step(), saved(kActivationTrace)},
        grad_branch, gradients);
    return gradients.input;
  }

  Tensor attention(const Tensor& grad_branch, const Tensor& grad_stream) {
    const Tensor context = saved(kContext);
    differentiate_weight(kOutWeight, grad_branch, context);
    if (!into_attention_) return {};

    const Tensor grad_context = project_gradient(grad_branch, operand(kOutWeight));
    const Tensor grad_qkv =
        call_.tiled() ? tiled_core(context, grad_context) : materialised_core(grad_context);
    sum_rows(grad_qkv, gradient_of(kInBias), vectors_);
    differentiate_weight(kInWeight, grad_qkv, saved(kAttentionInput));
    if (!through_attention_) return {};
    return project_gradient(grad_qkv, operand(kInWeight), grad_stream);
  }

  Tensor tiled_core(const Tensor& context, const Tensor& grad_context) const {
    const Tensor qkv = saved(kQkv);
    Tensor grad_qkv = allocate(qkv.sizes(), qkv.scalar_type());
    tiled_backward(call_.heads_in_place(qkv, context), saved(kSoftmax), call_.attention(),
                   call_.heads_in_place(grad_qkv, grad_context));
    return grad_qkv;
  }

  Tensor materialised_core(const Tensor& grad_context) {
    const Options& options = call_.options();
    const Tensor qkv = saved(kQkv);
    const Tensor grad_qkv = allocate(qkv.sizes(), qkv.scalar_type());
    const Tensor grad_out = to_heads(grad_context, options.heads, 1, {}, options.batch_first)[0];
    const Tensor grad_logits = materialised_backward(
        {qkv[0], qkv[1], qkv[2]},
        {saved_[kSoftmax].value(), saved_[kDroppedProbs].value_or(Tensor())}, call_.attention(),
        {grad_qkv[0], grad_qkv[1], grad_qkv[2], grad_out}, {});
    if (wanted_[kMasks]) gradients_[kMasks] = grad_logits;
    return to_tokens(grad_qkv, options.batch_first);
  }

  void differentiate_weight(Parameter weight, const Tensor& grad_output, const Tensor& input) {
    if (!wanted_.at(weight)) return;
    gradients_.at(weight) =
        weight_gradient(grad_output, input, call_.parameter(weight).scalar_type());
  }

  // Room for a parameter's gradient; absent unless it is wanted.
  Tensor gradient_of(Parameter index) {
    if (!wanted_.at(index)) return {};
    const Tensor& parameter = call_.parameter(index);
    return gradients_.at(index) = allocate(parameter.sizes(), parameter.scalar_type());
  }

  Tensor operand(Parameter weight) const {
    return saved_.at(cast_of(weight)) ? saved(cast_of(weight)) : call_.parameter(weight);
  }

  // A saved-tensor hook may have given it back with other strides.
  Tensor saved(Saved slot) const { return dense(saved_.at(slot)); }

  bool wants(std::initializer_list<int> indices) const {
    return std::any_of(indices.begin(), indices.end(), [&](int i) { return wanted_.at(i); });
  }

  const Call& call_;
  const std::array<MaybeTensor, kSavedCount>& saved_;
  const Wanted& wanted_;
  bool through_feed_forward_;  // whether the gradient of the block's input is needed
  bool through_attention_;
  bool into_attention_;  // whether the context's is
  VectorGradients vectors_;
  Gradients gradients_;
};

}  // namespace

Gradients backward(const Tensor& grad_output, const MaybeParameters& parameters,
                   const MaybeMasks& masks, const MaybeTensor& seed, const Options& options,
                   const std::array<MaybeTensor, kSavedCount>& saved, const Wanted& wanted) {
  const OpScope scope(grad_output);
  const Call call(grad_output, parameters, masks, seed, options);
  call.check(grad_output);  // an edit through `.data` is not seen by autograd's version check
  return Backward(call, saved, wanted).run(dense(grad_output));
}

}  // namespace tileformer::layer
