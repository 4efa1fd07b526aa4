// The forward's steps in reverse. A step is skipped when nothing before it wants a gradient, and
// the gradient that flows on is then absent. Each saved tensor is let go after its last use, and
// what `save_memory` left out is recomputed.
#include <algorithm>

#include "ops/activation.h"
#include "ops/cast.h"
#include "ops/layer/self_attention.h"
#include "ops/linear.h"
#include "ops/narrow_feed_forward.h"
#include "ops/norm.h"

namespace tileformer::layer {
namespace {

class Backward {
 public:
  Backward(const Call& call, SavedTensors saved, const Wanted& wanted)
      : call_(call), saved_(std::move(saved)), wanted_(wanted) {
    const bool norm_first = call.options().norm_first;
    const bool norm1 = wants({kNorm1Weight, kNorm1Bias});
    const bool norm2 = wants({kNorm2Weight, kNorm2Bias});
    through_attention_ = wants({kInput}) || (norm_first && norm1);
    into_attention_ = through_attention_ || wants({kInWeight, kInBias, kMasks});
    through_feed_forward_ =
        into_attention_ || wants({kOutWeight, kOutBias}) || (norm_first ? norm2 : norm1);
  }

  Gradients run(const Tensor& grad_output) {
    CastBatch casts(call_.branch_dtype());
    for (const Parameter weight : kWeights) {
      const Tensor cast = take(cast_of(weight));
      weights_.at(cast_of(weight)) =
          Weight(cast.defined() ? cast : casts.add(call_.parameter(weight)));
    }
    casts.launch();
    const c10::DataPtr parts = call_.split(weights_, Product::kGradient);
    call_.options().norm_first ? pre_norm(grad_output) : post_norm(grad_output);
    if (waiting_) finish_waiting(normalise_again(waiting_->norm));
    vectors_.finish();
    return std::move(gradients_);
  }

 private:
  // The gradients of the two terms of a residual sum.
  struct Fork {
    Tensor stream;
    Tensor branch;
  };

  // A weight's gradient that needs a norm's output, which that norm's backward is about to write.
  struct Waiting {
    Parameter weight;
    Tensor grad_output;
    NormSlots norm;
  };

  // The stream's gradient is summed in place by each block's last GEMM, after which the branch's
  // is no longer needed; so the two can be one tensor. But cuBLAS is slow to add to a wider type,
  // so where a norm comes next, that does it.
  void post_norm(const Tensor& grad_output) {
    Fork fork = norm_after_branch(kNorm2, kFeedForwardEnd, {.grad_y = grad_output});
    NormGradientInputs middle;
    if (call_.mixed()) middle.grad_y = std::move(fork.stream);
    (call_.mixed() ? middle.grad_y_as_branch : middle.grad_y) = feed_forward(std::move(fork));
    if (!through_feed_forward_) return;
    fork = norm_after_branch(kNorm1, kAttentionEnd, std::move(middle));
    gradients_[kInput] = attention(std::move(fork));
  }

  void pre_norm(const Tensor& grad_output) {
    Tensor grad = feed_forward({.branch = last_branch(grad_output)});
    if (!through_feed_forward_) return;
    Fork fork = norm_after_branch(kNorm2, kAttentionEnd,
                                  {.grad_y = std::move(grad), .grad_skip = grad_output});
    grad = attention({.branch = std::move(fork.branch)});
    if (!through_attention_) return;
    if (wanted_[kInput]) gradients_[kInput] = allocate(grad_output.sizes(), call_.stream_dtype());
    norm(kNorm1, {.grad_y = std::move(grad), .grad_skip = std::move(fork.stream)},
         {.z = gradients_[kInput]});
  }

  Tensor last_branch(const Tensor& grad_output) {
    const Elementwise end{.dropout = call_.dropout(kFeedForwardEnd.site)};
    const Tensor grad = separate_branch(grad_output, end.dropout);
    differentiate_elementwise(end, grad_output, grad, gradient_of(kFeedForwardEnd.bias), vectors_);
    return grad.defined() ? grad : grad_output;
  }

  Fork norm_after_branch(const NormSlots& slots, BranchEnd end, NormGradientInputs inputs) {
    inputs.dropout = call_.dropout(end.site);
    const Tensor stream = allocate(inputs.grad_y.sizes(), call_.stream_dtype());
    const Tensor branch = separate_branch(stream, inputs.dropout);
    norm(slots, std::move(inputs),
         {.z = stream, .branch = branch, .branch_bias = gradient_of(end.bias)});
    return {stream, branch.defined() ? branch : stream};
  }

  // Room for a branch's gradient; absent where it equals the stream's.
  Tensor separate_branch(const Tensor& stream, const Dropout& dropout) const {
    if (!dropout.active() && !call_.mixed()) return {};
    return allocate(stream.sizes(), call_.branch_dtype());
  }

  void norm(const NormSlots& slots, NormGradientInputs inputs, NormGradients gradients) {
    inputs.z = take(slots.input);
    inputs.statistics = take(slots.statistics);
    inputs.weight = call_.parameter(slots.weight);
    gradients.weight = gradient_of(slots.weight);
    gradients.bias = gradient_of(slots.bias);
    if (waiting_) {
      inputs.bias = call_.parameter(slots.bias);
      gradients.y_as_branch = allocate(inputs.z.sizes(), call_.branch_dtype());
    }
    differentiate_norm(inputs, gradients, vectors_);
    inputs = {};
    if (waiting_) finish_waiting(gradients.y_as_branch);
  }

  Tensor normalise_again(const NormSlots& slots) const {
    const Tensor z = dense(saved_.at(slots.input));
    Tensor y = allocate(z.sizes(), call_.branch_dtype());
    normalise({.stream = z,
               .weight = call_.parameter(slots.weight),
               .bias = call_.parameter(slots.bias),
               .eps = call_.options().eps.at(slots.index)},
              {.y_as_branch = y});
    return y;
  }

  const NormSlots& norm_before_feed_forward() const {
    return call_.options().norm_first ? kNorm2 : kNorm1;
  }

  // Returns the gradient of the block's input, added to the stream's if that is present.
  Tensor feed_forward(Fork grads) {
    if (call_.narrow()) return narrow_block(grads);
    const Tensor grad = through_activation(grads.branch);
    grads.branch.reset();
    if (!grad.defined()) return {};
    differentiate_first_weight(kUpWeight, grad, kFeedForwardInput, norm_before_feed_forward());
    if (!through_feed_forward_) return {};
    return project_gradient(grad, operand(kUpWeight), std::move(grads.stream));
  }

  Tensor through_activation(const Tensor& grad_branch) {
    const ActivationStep step = call_.activation_step();
    Activated activated{take(kHidden), take(kActivationTrace)};
    if (!activated.hidden.defined() && activated.trace.defined()) {
      const Tensor& product = activated.trace;
      const Tensor hidden =
          is_sole_owner(product) ? product : allocate(product.sizes(), product.scalar_type());
      Tensor grad = differentiate_and_reactivate(grad_branch, operand(kDownWeight), step, product,
                                                 hidden, gradient_of(kUpBias), vectors_);
      differentiate_weight(kDownWeight, grad_branch, hidden);
      return grad;
    }
    if (!activated.hidden.defined()) {
      saved_[kFeedForwardInput] = normalise_again(norm_before_feed_forward());
      activated =
          activate_projection(saved_[kFeedForwardInput], operand(kUpWeight), step, Trace::kAny);
    }
    differentiate_weight(kDownWeight, grad_branch, activated.hidden);
    if (!through_feed_forward_ && !wants({kUpWeight, kUpBias})) return {};
    if (activated.trace.defined()) activated.hidden.reset();
    return differentiate_activation(grad_branch, operand(kDownWeight), step, activated,
                                    gradient_of(kUpBias), vectors_);
  }

  Tensor narrow_block(const Fork& grads) {
    NarrowGradients gradients{.add_to_input = grads.stream.defined(),
                              .up_weight = gradient_of(kUpWeight),
                              .up_bias = gradient_of(kUpBias),
                              .down_weight = gradient_of(kDownWeight)};
    if (through_feed_forward_) {
      gradients.input = grads.stream.defined()
                            ? grads.stream
                            : allocate(grads.branch.sizes(), call_.branch_dtype());
    }
    differentiate_narrow_feed_forward(
        {take(kFeedForwardInput), operand(kUpWeight), operand(kDownWeight), call_.activation_step(),
         take(kActivationTrace)},
        grads.branch, gradients);
    return gradients.input;
  }

  Tensor attention(Fork grads) {
    const Tensor grad_qkv = through_context(std::move(grads.branch));
    if (!into_attention_) return {};
    sum_rows(grad_qkv, gradient_of(kInBias), vectors_);
    differentiate_first_weight(kInWeight, grad_qkv, kAttentionInput, kNorm1);
    if (!through_attention_) return {};
    return project_gradient(grad_qkv, operand(kInWeight), std::move(grads.stream));
  }

  Tensor through_context(Tensor grad_branch) {
    const Tensor qkv = take(kQkv);
    Attended attended{take(kContext), std::move(saved_[kSoftmax]),
                      std::move(saved_[kDroppedProbs])};
    if (!attended.context.defined()) attended = attend(call_, qkv, true);
    differentiate_weight(kOutWeight, grad_branch, attended.context);
    if (!into_attention_) return {};
    const Tensor grad_context = project_gradient(grad_branch, operand(kOutWeight));
    grad_branch.reset();
    AttentionGradients gradients = differentiate_attention(call_, qkv, attended, grad_context);
    if (wanted_[kMasks]) gradients_[kMasks] = std::move(gradients.scores);
    return gradients.qkv;
  }

  // For the weight that opens a block. Where its input was not saved, it is the output of `norm`.
  void differentiate_first_weight(Parameter weight, const Tensor& grad_output, Saved slot,
                                  const NormSlots& norm) {
    if (const Tensor input = take(slot); input.defined()) {
      differentiate_weight(weight, grad_output, input);
    } else if (wanted_.at(weight)) {
      waiting_ = {weight, grad_output, norm};
    }
  }

  void finish_waiting(const Tensor& normalised) {
    if (waiting_) differentiate_weight(waiting_->weight, waiting_->grad_output, normalised);
    waiting_.reset();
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

  const Weight& operand(Parameter weight) const { return weights_.at(cast_of(weight)); }

  // A saved-tensor hook may have given it back with other strides.
  Tensor take(Saved slot) { return dense(std::exchange(saved_.at(slot), Tensor())); }

  bool wants(std::initializer_list<int> indices) const {
    return std::any_of(indices.begin(), indices.end(), [&](int i) { return wanted_.at(i); });
  }

  const Call& call_;
  SavedTensors saved_;
  Weights weights_;
  const Wanted& wanted_;
  bool through_feed_forward_;  // whether the gradient of the block's input is needed
  bool through_attention_;
  bool into_attention_;  // whether the context's is
  std::optional<Waiting> waiting_;
  VectorGradients vectors_;
  Gradients gradients_;
};

}  // namespace

Gradients backward(const Tensor& grad_output, const Arguments& arguments, const Options& options,
                   SavedTensors saved, const Wanted& wanted) {
  const OpScope scope(grad_output);
  // It checks the parameters again: autograd's version check does not see an edit through `.data`.
  const Call call(grad_output, arguments, options);
  return Backward(call, std::move(saved), wanted).run(dense(grad_output));
}

}  // namespace tileformer::layer
