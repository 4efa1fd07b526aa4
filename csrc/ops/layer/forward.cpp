// Each block ends in a GEMM. Its bias, dropout and the residual sum belong to the norm that
// follows, or in a pre-norm layer to the GEMM's epilogue where that is faster.
#include "ops/cast.h"
#include "ops/layer/self_attention.h"
#include "ops/linear.h"
#include "ops/narrow_feed_forward.h"
#include "ops/norm.h"

namespace tileformer::layer {
namespace {

int64_t bytes_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.numel() * tensor.element_size() : 0;
}

class Forward {
 public:
  Forward(const Call& call, bool save)
      : call_(call), save_(save), lean_(save && call.options().save_memory) {}

  Tensor run(const Tensor& input) {
    const Tensor stream =
        input.scalar_type() == call_.stream_dtype() ? input : input.to(call_.stream_dtype());
    CastBatch casts(call_.branch_dtype());
    Tensor operand = call_.options().norm_first ? Tensor() : casts.add(input);
    in_bias_ = casts.add(call_.parameter(kInBias));
    for (const Parameter index : kWeights) {
      const Tensor& cast = weights_.at(cast_of(index)) = Weight(casts.add(call_.parameter(index)));
      if (!cast.is_same(call_.parameter(index))) keep_unless_lean(cast_of(index), cast);
    }
    casts.launch();
    const c10::DataPtr parts = call_.split(weights_, Product::kOutput);
    Tensor output =
        call_.options().norm_first ? pre_norm(stream) : post_norm(stream, std::move(operand));
    if (lean_ && !call_.narrow()) spare_a_tenth();
    return output;
  }

  SavedTensors take_saved() { return std::move(saved_); }

 private:
  // A block takes its input by value, and lets go of it as soon as it can.
  Tensor post_norm(const Tensor& stream, Tensor operand) {
    keep(kAttentionInput, operand);
    // The first norm's input is saved, so the second can work out its float32 output from that.
    const bool renormalises = save_ && call_.mixed();
    NormOutputs middle;
    {
      const NormInputs first = joined(attention(stream, std::move(operand)));
      if (!renormalises) middle.y_as_stream = like(stream);
      if (call_.mixed()) middle.y_as_branch = as_operand(stream);
      norm(kNorm1, first, middle);
    }
    operand = call_.mixed() ? std::move(middle.y_as_branch) : middle.y_as_stream;
    const Tensor& residual = renormalises ? saved_[kNorm1Input] : middle.y_as_stream;
    NormInputs second = call_.narrow() ? narrow_block(residual, operand)
                                       : joined(feed_forward(residual, std::move(operand)));
    if (renormalises) {
      second.stream_norm = {pointer_to<RowStatistics, float>(saved_[kNorm1Statistics]),
                            any_vector(call_.parameter(kNorm1Weight)),
                            any_vector(call_.parameter(kNorm1Bias))};
    }
    const NormOutputs last{.y_as_stream = like(stream)};
    norm(kNorm2, second, last);
    return last.y_as_stream;
  }

  Tensor pre_norm(const Tensor& stream) {
    NormOutputs middle = normalised_after_attention(stream);
    return call_.narrow() ? added(narrow_block(middle.z, middle.y_as_branch))
                          : residual_sum(feed_forward(middle.z, std::move(middle.y_as_branch)));
  }

  NormOutputs normalised_after_attention(const Tensor& stream) {
    NormOutputs first{.y_as_branch = as_operand(stream)};
    norm(kNorm1, {.stream = stream}, first);
    keep_unless_lean(kAttentionInput, first.y_as_branch);
    const ResidualSum terms = attention(stream, std::move(first.y_as_branch));
    // A norm that is given the sum reads no branch and writes no sum.
    const Tensor sum =
        fused_residual_sum(terms, terms.input.element_size() + stream.element_size());
    const NormInputs inputs = sum.defined() ? NormInputs{.stream = sum} : joined(terms);
    NormOutputs middle{.z = sum.defined() ? Tensor() : like(stream),
                       .y_as_branch = as_operand(stream)};
    norm(kNorm2, inputs, middle);
    if (sum.defined()) middle.z = sum;
    return middle;
  }

  ResidualSum attention(const Tensor& stream, Tensor input) {
    const Tensor qkv = project_qkv(call_, input, weight(kInWeight), in_bias_);
    input.reset();
    const Attended attended = attend(call_, qkv, save_);
    keep(kQkv, qkv);
    keep(kContext, attended.context);
    keep(kSoftmax, attended.softmax);
    keep(kDroppedProbs, attended.dropped_probs);
    return {stream, attended.context, weight(kOutWeight), call_.parameter(kAttentionEnd.bias),
            call_.dropout(kAttentionEnd.site)};
  }

  ResidualSum feed_forward(const Tensor& stream, Tensor input) {
    const Trace trace = lean_ ? Trace::kProduct : save_ ? Trace::kAny : Trace::kNone;
    const Activated activated =
        activate_projection(input, weight(kUpWeight), call_.activation_step(), trace);
    keep_unless_lean(kFeedForwardInput, input);
    input.reset();
    keep(kActivationTrace, activated.trace);
    activated.trace.defined() ? keep_unless_lean(kHidden, activated.hidden)
                              : keep(kHidden, activated.hidden);
    return {stream, activated.hidden, weight(kDownWeight), call_.parameter(kFeedForwardEnd.bias),
            call_.dropout(kFeedForwardEnd.site)};
  }

  NormInputs narrow_block(const Tensor& stream, const Tensor& input) {
    NarrowFeedForward block{input, weight(kUpWeight), weight(kDownWeight), call_.activation_step()};
    Tensor branch = narrow_feed_forward(block, save_);
    keep(kFeedForwardInput, input);
    keep(kActivationTrace, block.gates);
    return {stream, std::move(branch), call_.parameter(kFeedForwardEnd.bias),
            call_.dropout(kFeedForwardEnd.site)};
  }

  static Tensor added(const NormInputs& terms) {
    Tensor sum = like(terms.stream);
    apply_elementwise({.x = terms.branch, .bias = terms.branch_bias, .dropout = terms.dropout},
                      terms.stream, sum);
    return sum;
  }

  static NormInputs joined(const ResidualSum& terms) {
    return {terms.residual, project(terms.input, terms.weight), terms.bias, terms.dropout};
  }

  void norm(const NormSlots& slots, NormInputs inputs, NormOutputs outputs) {
    inputs.weight = call_.parameter(slots.weight);
    inputs.bias = call_.parameter(slots.bias);
    inputs.eps = call_.options().eps.at(slots.index);
    if (save_) {
      if (inputs.branch.defined() && !outputs.z.defined()) outputs.z = like(inputs.stream);
      outputs.statistics = allocate_norm_statistics(inputs.stream);
      keep(slots.input, inputs.branch.defined() ? outputs.z : inputs.stream);
      keep(slots.statistics, outputs.statistics);
    }
    normalise(inputs, outputs);
  }

  void keep(Saved slot, const Tensor& tensor) {
    if (save_) saved_.at(slot) = tensor;
  }

  // For what the backward can recompute at little cost.
  void keep_unless_lean(Saved slot, const Tensor& tensor) {
    if (lean_) {
      spared_bytes_ += bytes_of(tensor);
    } else {
      keep(slot, tensor);
    }
  }

  // Where that is under a tenth, as with ReLU, the backward runs attention or a GEMM again.
  void spare_a_tenth() {
    int64_t total = spared_bytes_;
    for (const Tensor& tensor : saved_) total += bytes_of(tensor);
    const auto suffices_to_drop = [&](std::initializer_list<Saved> slots) {
      int64_t spared = spared_bytes_;
      for (const Saved slot : slots) spared += bytes_of(saved_.at(slot));
      if (10 * spared < total) return false;
      for (const Saved slot : slots) saved_.at(slot).reset();
      return true;
    };
    if (suffices_to_drop({}) || suffices_to_drop({kContext, kSoftmax, kDroppedProbs})) return;
    suffices_to_drop({kHidden, kActivationTrace});
  }

  const Weight& weight(Parameter index) const { return weights_.at(cast_of(index)); }

  static Tensor like(const Tensor& tensor) {
    return allocate(tensor.sizes(), tensor.scalar_type());
  }

  Tensor as_operand(const Tensor& stream) const {
    return allocate(stream.sizes(), call_.branch_dtype());
  }

  const Call& call_;
  bool save_;
  bool lean_;
  int64_t spared_bytes_ = 0;
  Weights weights_;
  Tensor in_bias_;
  SavedTensors saved_;
};

}  // namespace

std::tuple<Tensor, SavedTensors> forward(const Tensor& input, const Arguments& arguments,
                                         const Options& options, bool save) {
  const OpScope scope(input);
  const Call call(input, arguments, options);
  Forward pass(call, save);
  Tensor output = pass.run(dense(input));
  return {std::move(output), pass.take_saved()};
}

}  // namespace tileformer::layer
