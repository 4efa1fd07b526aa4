// Each block ends in a GEMM. Its bias, dropout and the residual sum belong to the norm that
// follows, or in a pre-norm layer to the GEMM's epilogue where that is faster.
#include "ops/cast.h"
#include "ops/layer/call.h"
#include "ops/linear.h"
#include "ops/materialised_attention.h"
#include "ops/narrow_feed_forward.h"
#include "ops/norm.h"
#include "ops/tiled_attention.h"
#include "ops/transform.h"

namespace tileformer::layer {
namespace {

class Forward {
 public:
  Forward(const Call& call, bool save) : call_(call), save_(save) {}

  Tensor run(const Tensor& input) {
    const Tensor stream =
        input.scalar_type() == call_.stream_dtype() ? input : input.to(call_.stream_dtype());
    CastBatch casts(call_.branch_dtype());
    const Tensor attention_input = call_.options().norm_first ? Tensor() : casts.add(input);
    for (const Parameter index : {kInWeight, kInBias, kOutWeight, kUpWeight, kDownWeight}) {
      operands_.at(index) = casts.add(call_.parameter(index));
    }
    casts.launch();
    for (const Parameter weight : kWeights) {
      const Tensor& operand = operands_.at(weight);
      if (!operand.is_same(call_.parameter(weight))) keep(cast_of(weight), operand);
    }
    return call_.options().norm_first ? pre_norm(stream) : post_norm(stream, attention_input);
  }

  SavedTensors take_saved() { return std::move(saved_); }

 private:
  Tensor post_norm(const Tensor& stream, const Tensor& attention_input) {
    const NormInputs first = joined(attention(stream, attention_input));
    NormOutputs middle{.y_as_stream = like(stream)};
    if (call_.branch_dtype() != call_.stream_dtype()) middle.y_as_branch = as_operand(stream);
    norm(kNorm1, first, middle);

    const Tensor& operand = middle.y_as_branch.defined() ? middle.y_as_branch : middle.y_as_stream;
    const NormInputs second = narrow(operand) ? narrow_block(middle.y_as_stream, operand)
                                              : joined(feed_forward(middle.y_as_stream, operand));
    const NormOutputs last{.y_as_stream = like(stream)};
    norm(kNorm2, second, last);
    return last.y_as_stream;
  }

  Tensor pre_norm(const Tensor& stream) {
    const NormOutputs first{.y_as_branch = as_operand(stream)};
    norm(kNorm1, {.stream = stream}, first);
    const ResidualSum terms = attention(stream, first.y_as_branch);
    // A norm that is given the sum reads no branch and writes no sum.
    Tensor sum = fused_residual_sum(terms, terms.input.element_size() + stream.element_size());
    const NormInputs inputs = sum.defined() ? NormInputs{.stream = sum} : joined(terms);
    NormOutputs middle{.y_as_branch = as_operand(stream)};
    if (!sum.defined()) middle.z = sum = like(stream);
    norm(kNorm2, inputs, middle);
    const Tensor& operand = middle.y_as_branch;
    return narrow(operand) ? added(narrow_block(sum, operand))
                           : residual_sum(feed_forward(sum, operand));
  }

  ResidualSum attention(const Tensor& stream, const Tensor& input) {
    keep(kAttentionInput, input);
    const Tensor context = call_.tiled() ? tiled_context(input) : materialised_context(input);
    keep(kContext, context);
    return {stream, context, operands_[kOutWeight], call_.parameter(kAttentionEnd.bias),
            call_.dropout(kAttentionEnd.site)};
  }

  Tensor tiled_context(const Tensor& input) {
    const Tensor qkv = project(input, operands_[kInWeight], operands_[kInBias]);
    Tensor context = like(input);
    keep(kQkv, qkv);
    keep(kSoftmax, tiled_forward(call_.heads_in_place(qkv, context), call_.attention(), save_));
    return context;
  }

  Tensor materialised_context(const Tensor& input) {
    const Options& options = call_.options();
    const Tensor qkv = to_heads(project(input, operands_[kInWeight]), options.heads, 3,
                                operands_[kInBias], options.batch_first);
    const Tensor context = allocate(qkv.sizes().slice(1), qkv.scalar_type());
    const Probabilities probabilities =
        materialised_forward({qkv[0], qkv[1], qkv[2], context}, call_.attention(), save_);
    keep(kQkv, qkv);
    keep(kSoftmax, probabilities.probs);
    keep(kDroppedProbs, probabilities.dropped);
    return to_tokens(context.unsqueeze(0), options.batch_first);
  }

  ResidualSum feed_forward(const Tensor& stream, const Tensor& input) {
    const Activated activated =
        activate_projection(input, operands_[kUpWeight], call_.activation_step(), save_);
    keep(kFeedForwardInput, input);
    keep(kActivationTrace, activated.trace);
    keep(kHidden, activated.hidden);
    return {stream, activated.hidden, operands_[kDownWeight], call_.parameter(kFeedForwardEnd.bias),
            call_.dropout(kFeedForwardEnd.site)};
  }

  bool narrow(const Tensor& input) const {
    return is_narrow(input.scalar_type(), row_count(input), input.size(-1),
                     operands_[kUpWeight].size(0));
  }

  NormInputs narrow_block(const Tensor& stream, const Tensor& input) {
    NarrowFeedForward block{input, operands_[kUpWeight], operands_[kDownWeight],
                            call_.activation_step()};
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

  static Tensor like(const Tensor& tensor) {
    return allocate(tensor.sizes(), tensor.scalar_type());
  }

  Tensor as_operand(const Tensor& stream) const {
    return allocate(stream.sizes(), call_.branch_dtype());
  }

  const Call& call_;
  bool save_;
  std::array<Tensor, kParameterCount> operands_;  // in the branch's dtype
  SavedTensors saved_;
};

}  // namespace

std::tuple<Tensor, SavedTensors> forward(const Tensor& input, const MaybeParameters& parameters,
                                         const MaybeMasks& masks, const MaybeTensor& seed,
                                         const Options& options, bool save) {
  const OpScope scope(input);
  const Call call(input, parameters, masks, seed, options);
  call.check(input);
  Forward pass(call, save);
  Tensor output = pass.run(dense(input));
  return {std::move(output), pass.take_saved()};
}

}  // namespace tileformer::layer
