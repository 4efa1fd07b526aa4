// The forward's plan. Each branch ends in a projection, whose bias, dropout and residual sum belong
// to the norm that follows, or in a pre-norm layer to that GEMM's epilogue where that is faster.
// Otherwise a scaled branch has a pass of its own for them.
#include "kernels/norm/norm.h"
#include "layer/block_attention.h"
#include "layer/cached_attention.h"
#include "layer/pass.h"

namespace tileformer::layer {
namespace {

class Forward : Pass {
 public:
  Forward(const Problem& problem, bool saves) : Pass(problem), saves_(saves) {}

  Plan plan() && {
    const Buffer input =
        planner_.given("input", kInput, problem_.tokens(), problem_.width, problem_.input_dtype());
    const bool only_projects = problem_.part == Part::kBeforeAttention;
    if (!only_projects)
      output_ =
          planner_.result("output", kOutput, problem_.tokens(), problem_.width, stream_dtype_);
    if (saves_) saved_ = declare_saved(planner_, problem_, Allocation::Kind::kResult, input);
    const Buffer copy = saves_input_itself(problem_) ? Buffer()
                        : layer_.norm_first          ? saved_[0].norm_input
                                                     : saved_[0].branch_input.plain;

    Casts to_stream(planner_, stream_dtype_), to_branch(planner_, branch_dtype_);
    Quantisations to_fp8(planner_);
    const bool share_input = !layer_.norm_first && !problem_.is_mixed();
    Operand operand = layer_.norm_first ? Buffer() : to_branch.of(input, copy);
    if (operand && layer_.blocks[0].first.fp8)
      operand.fp8 = to_fp8.of(operand.plain, saved_[0].branch_input.fp8);
    const Buffer stream =
        share_input ? operand.plain : to_stream.of(input, layer_.norm_first ? copy : Buffer());
    to_stream.finish();
    prepare_operands(to_branch, to_fp8, nullptr);
    if (only_projects) {
      const Buffer keys = planner_.result("keys", kKeys, problem_.tokens(),
                                          problem_.shares_of(0).total(), branch_dtype_);
      project_own(0, layer_.norm_first ? normalised(0, {.stream = stream}) : operand, keys);
    } else {
      layer_.norm_first ? norms_before(stream) : norms_after(stream, operand);
    }
    return finish(saves_);
  }

 private:
  // A branch up to its last projection, which has yet to run unless there is a product.
  struct Branch {
    int block;
    Operand last_input;
    Buffer product;
  };

  void norms_after(const Buffer& input, Operand operand) {
    NormStep next{.stream = input};
    for (int block = 0; block < block_count(); ++block) {
      NormStep step = norm_of(block, next);
      add_join(step, branch(block, operand));
      step.z = saved_.at(block).norm_input;
      if (block + 1 == block_count()) {
        step.y_as_stream = output_;
        return normalise(planner_, step);
      }
      if (!problem_.is_mixed()) {
        step.y_as_stream = stream_rows("stream", saved_.at(block + 1).branch_input.plain);
      } else if (!saves_) {
        // With its input saved, the next norm can work this one's float32 output out from that.
        step.y_as_stream = stream_rows("stream");
      }
      operand = normalise_for(block + 1, step);
      next = step.y_as_stream ? NormStep{.stream = step.y_as_stream}
                              : NormStep{.stream = step.z,
                                         .earlier_weights = step.weights,
                                         .earlier_statistics = step.statistics};
    }
  }

  void norms_before(Buffer stream) {
    std::optional<Branch> earlier;
    for (int block = 0; block < block_count(); ++block) {
      NormStep step{.stream = stream};
      if (earlier) {
        const Buffer sum = stream_rows("stream", saved_.at(block).norm_input);
        // A norm that is given the sum reads no branch, and writes no sum.
        const bool is_scaled = layer_.blocks[earlier->block].is_scaled();
        if (try_join_in_gemm(
                *earlier, stream, sum,
                size_of(branch_dtype_) + (is_scaled ? 2 : 1) * size_of(stream_dtype_))) {
          step.stream = sum;
        } else if (is_scaled) {
          join_alone(*earlier, stream, sum);
          step.stream = sum;
        } else {
          add_join(step, *earlier);
          step.z = sum;
        }
        stream = sum;
      }
      const bool is_done = block == 0 && problem_.part == Part::kAfterAttention;
      earlier = branch(block, is_done ? Operand() : normalised(block, step));
    }
    if (!earlier || try_join_in_gemm(*earlier, stream, output_,
                                     size_of(branch_dtype_) + 2 * size_of(stream_dtype_)))
      return;
    join_alone(*earlier, stream, output_);
  }

  NormStep norm_of(int block, NormStep inputs) const {
    inputs.weights = operands_.at(block).norm.weights;
    inputs.statistics = saved_.at(block).norm_statistics;
    return inputs;
  }

  // A pre-norm branch's input.
  Operand normalised(int block, const NormStep& inputs) {
    return normalise_for(block, norm_of(block, inputs));
  }

  // Runs a norm whose output is that block's branch's input, and returns that in the forms needed.
  Operand normalise_for(int block, NormStep step) {
    const Projection& first = layer_.blocks[block].first;
    const Operand& saved = saved_.at(block).branch_input;
    Operand input;
    if (first.fp8 && norm_can_write_fp8(problem_.width)) {
      input.fp8 = step.y_in_fp8 =
          saved.fp8 ? saved.fp8
                    : Fp8Buffer::temporary(planner_, "branch input", problem_.tokens(),
                                           problem_.width, Scaled::kByRow);
      step.fp8_rounded_from = branch_dtype_;
    }
    if (step.y_as_stream && !problem_.is_mixed()) {
      input.plain = step.y_as_stream;
    } else if (!input.fp8 || !first.reads_only_fp8()) {
      input.plain = step.y_as_branch = branch_rows("branch input", saved.plain);
    }
    normalise(planner_, step);
    return first.fp8 ? with_fp8(planner_, input, saved.fp8) : input;
  }

  void add_join(NormStep& step, const Branch& branch) {
    step.branch = product_of(branch);
    step.join = operands_.at(branch.block).join;
  }

  void join_alone(const Branch& branch, const Buffer& stream, const Buffer& sum) {
    apply_pointwise(planner_, operands_.at(branch.block).join, product_of(branch), stream, sum);
  }

  bool try_join_in_gemm(const Branch& branch, const Buffer& stream, const Buffer& sum,
                        int64_t spared_bytes) {
    const Block& block = layer_.blocks[branch.block];
    const BlockOperands& operands = operands_.at(branch.block);
    return !branch.product && !block.output_norm &&
           try_project_and_join(planner_, branch.last_input, operands.last, operands.join, stream,
                                sum, saved_.at(branch.block).branch, spared_bytes);
  }

  Buffer product_of(const Branch& branch) {
    if (branch.product) return branch.product;
    const Buffer product = branch_rows("branch", saved_.at(branch.block).branch);
    apply_linear(planner_, operands_.at(branch.block).last, branch.last_input, product);
    if (!layer_.blocks[branch.block].output_norm) return product;
    const Buffer result = branch_rows("normalised branch");
    normalise(planner_, {.weights = operands_.at(branch.block).output_norm.weights,
                         .stream = product,
                         .y_as_stream = result,
                         .statistics = saved_.at(branch.block).branch_statistics});
    return result;
  }

  Branch branch(int block, const Operand& input) {
    const SavedBlock& saved = saved_.at(block);
    if (attends(block)) {
      const Buffer context =
          problem_.is_cached() ? attend_to_earlier(block, input) : attend(block, input);
      return {block, saved.context.fp8 ? with_fp8(planner_, context, saved.context.fp8) : context};
    }
    if (is_narrow(block)) {
      const Buffer product = branch_rows("branch", saved.branch);
      run_narrow_block(planner_, narrow_block(block, input.plain), product);
      return {block, {}, product};
    }
    const Operand hidden = inner_rows(block, "hidden", saved.hidden);
    if (layer_.blocks[block].is_gated()) {
      const BlockOperands& operands = operands_.at(block);
      project_and_gate(planner_, operands.first[0], input, operands.inner, saved.gate_product,
                       hidden);
      return {block, hidden};
    }
    // Unless it is saved, the backward needs the product to work it out again.
    const bool keeps_product = !saved.hidden && layer_.blocks[block].last.learns();
    activate_block(block, input, {hidden, saved.product_or_slope}, keeps_product, false);
    return {block, hidden};
  }

  Buffer attend(int block, const Operand& input) {
    const SavedBlock& saved = saved_.at(block);
    const std::vector<Outputs> outputs = outputs_of(layer_.blocks[block]);
    BlockAttention attention(planner_, problem_, block, operands_.at(block), saved);
    for (int i = 0; i < std::ssize(outputs); ++i) {
      const Side side = outputs[i].side;
      const Operand source = side == kOwn ? input : memory();
      const Buffer returned =
          problem_.returns_keys && i + 1 == std::ssize(outputs)
              ? planner_.result("keys", tag_for(kKeys, side), source.rows(),
                                problem_.shares_of(block).width(outputs[i].first, outputs[i].count),
                                branch_dtype_)
              : Buffer();
      attention.project(i, source, returned, false);
    }
    return attention.attend({saved.context.plain, saved.softmax, saved.dropped_probs}, false)
        .context;
  }

  Buffer attend_to_earlier(int block, const Operand& input) {
    const bool is_cross = layer_.blocks[block].is_cross();
    if (!is_cross && !problem_.cache) return given_context(planner_, problem_, branch_dtype_);
    const Buffer projected =
        rows("qkv", {}, problem_.shares_of(block).width(0, is_cross ? 1 : 3), branch_dtype_);
    project_own(block, input, projected);
    if (is_cross) return attend_to_held(planner_, problem_, block, projected);
    const CacheAttention cache(planner_, problem_);
    cache.append(planner_, projected);
    return cache.attend(planner_, branch_dtype_);
  }

  // What an attention takes from the layer's own tokens.
  void project_own(int block, const Operand& input, const Buffer& target) {
    const BlockOperands& operands = operands_.at(block);
    const HeadSteps steps = head_steps_of(planner_, problem_, block,
                                          outputs_of(layer_.blocks[block])[0], operands.head_norms);
    project_heads(planner_, operands.first[0], input, steps, target, target, false);
  }

  bool saves_;
  Buffer output_;
};

}  // namespace

Plan plan_forward(const Problem& problem, bool saves) {
  if (problem.is_cached() && has_few_tokens(problem)) return plan_few_tokens(problem);
  return Forward(problem, saves).plan();
}

}  // namespace tileformer::layer
