// The backward's plan: the forward's steps in reverse, as far as anything wants a gradient. What
// the forward did not save is recomputed.
#include <algorithm>

#include "layer/block_attention.h"
#include "layer/pass.h"

namespace tileformer::layer {
namespace {

class Backward : Pass {
 public:
  Backward(const Problem& problem, const Wanted& wanted)
      : Pass(problem), wanted_(wanted), sums_(planner_), fp8_gradients_(planner_) {}

  Plan plan() && {
    const int64_t tokens = problem_.tokens(), width = problem_.width;
    const Buffer grad_output =
        planner_.given("output gradient", kOutput, tokens, width, stream_dtype_);
    const Buffer input =
        saves_input_itself(problem_)
            ? planner_.given("input", kInput, tokens, width, problem_.input_dtype())
            : Buffer();
    saved_ = declare_saved(
        planner_, problem_,
        wanted_.spends_saved ? Allocation::Kind::kSpent : Allocation::Kind::kGiven, input);
    if (wanted_.gradients[kInput])
      grad_input_ = planner_.result("input gradient", kInput, tokens, width, stream_dtype_);
    Casts casts(planner_, branch_dtype_);
    Quantisations none(planner_);
    prepare_operands(casts, none, &wanted_);
    layer_.norm_first ? norms_before(grad_output) : norms_after(grad_output);
    fp8_gradients_.finish();
    sums_.finish();
    return finish(/*is_training=*/true);
  }

 private:
  // The gradients of the two terms of a residual sum. They are one buffer where they are equal.
  struct Fork {
    Buffer stream;
    Buffer branch;
  };

  // Of each of `outputs_of(block)`.
  using Gradients = std::array<Operand, kMostOutputs>;

  // A branch adds its input's gradient to the stream's, in its last GEMM. But cuBLASLt is slow to
  // add to a wider type, so where a norm comes next, that does it.
  void norms_after(const Buffer& grad_output) {
    NormGradientStep step{.grad_y = grad_output};
    for (int block = block_count() - 1; block >= 0; --block) {
      const Fork fork = through_norm_and_join(
          block, block, step, stream_rows("stream gradient", block == 0 ? grad_input_ : Buffer()));
      const bool norm_adds = problem_.is_mixed() && block > 0;
      const Buffer grad = through_branch(block, fork.branch, norm_adds ? Buffer() : fork.stream);
      if (!grad) return;
      step = {.grad_y = fork.stream, .grad_y_as_branch = norm_adds ? grad : Buffer()};
    }
  }

  void norms_before(const Buffer& grad_output) {
    Fork fork = through_join(block_count() - 1, grad_output);
    for (int block = block_count() - 1; block >= 0; --block) {
      const NormGradientStep step{.grad_y = through_branch(block, fork.branch, {}),
                                  .grad_skip = fork.stream};
      if (!step.grad_y) return;
      if (block == 0) return through_norm(0, step, grad_input_);
      const Buffer grad_sum = stream_rows("stream gradient");
      if (layer_.blocks[block - 1].is_scaled()) {
        through_norm(block, step, grad_sum);
        fork = through_join(block - 1, grad_sum);
      } else {
        fork = through_norm_and_join(block, block - 1, step, grad_sum);
      }
    }
  }

  // Absent where the branch's gradient equals the stream's.
  Buffer room_for_branch(int block) {
    const bool differs =
        operands_.at(block).join.dropout || problem_.is_mixed() || layer_.blocks[block].is_scaled();
    return differs ? branch_rows("branch gradient") : Buffer();
  }

  Fork through_join(int block, const Buffer& grad_sum) {
    const BlockOperands& operands = operands_.at(block);
    const Buffer separate = room_for_branch(block);
    differentiate_pointwise(planner_, operands.join,
                            operands.grad_scale ? saved_.at(block).branch : Buffer(), grad_sum,
                            separate, operands.grad_last_bias, sums_, operands.grad_scale);
    return {grad_sum, separate ? separate : grad_sum};
  }

  // Through the norm of `block`, whose input is the sum that ends `joined`.
  Fork through_norm_and_join(int block, int joined, NormGradientStep step, const Buffer& grad_sum) {
    step.dropout = operands_.at(joined).join.dropout;
    step.grad_branch = room_for_branch(joined);
    step.grad_branch_bias = operands_.at(joined).grad_last_bias;
    through_norm(block, step, grad_sum);
    return {grad_sum, step.grad_branch ? step.grad_branch : grad_sum};
  }

  void through_norm(int block, NormGradientStep step, const Buffer& grad_z) {
    const NormOperands& norm = operands_.at(block).norm;
    step.weights = norm.weights;
    step.z = saved_.at(block).norm_input;
    step.statistics = saved_.at(block).norm_statistics;
    step.grad_z = grad_z;
    step.grad_weight = norm.grad_weight;
    step.grad_bias = norm.grad_bias;
    if (!waiting_.empty()) step.y_as_branch = branch_rows("branch input");
    differentiate_norm(planner_, step, sums_);
    for (LinearGradient& gradient : std::exchange(waiting_, {}))
      gradient.differentiate_weights(step.y_as_branch);
  }

  Buffer through_output_norm(int block, const Buffer& grad_y) {
    if (!layer_.blocks[block].output_norm) return grad_y;
    const BlockOperands& operands = operands_.at(block);
    const Buffer grad_z = branch_rows("branch gradient");
    differentiate_norm(planner_,
                       {.weights = operands.output_norm.weights,
                        .z = saved_.at(block).branch,
                        .statistics = saved_.at(block).branch_statistics,
                        .grad_y = grad_y,
                        .grad_z = grad_z,
                        .grad_branch_bias = operands.grad_normalised_bias,
                        .grad_weight = operands.output_norm.grad_weight,
                        .grad_bias = operands.output_norm.grad_bias},
                       sums_);
    return grad_z;
  }

  // Returns the gradient of the branch's input: `sum`, which it is added to, or else a new buffer.
  // It is absent if nothing earlier wants it.
  Buffer through_branch(int block, const Buffer& grad_output, const Buffer& sum) {
    const BlockOperands& operands = operands_.at(block);
    fp8_gradients_.finish();  // the later block's, whose saved tensors then make room
    const Buffer grad_branch = through_output_norm(block, grad_output);
    const Buffer grad_input =
        !passes_back(block) ? Buffer() : branch_rows("branch input gradient", sum);
    if (is_narrow(block)) {
      differentiate_narrow_block(planner_, narrow_block(block, saved_.at(block).branch_input.plain),
                                 grad_branch,
                                 {grad_input, static_cast<bool>(sum), operands.first[0].grad_weight,
                                  operands.grad_first_bias, operands.last.grad_weight});
      return grad_input;
    }

    LinearGradient last(planner_, operands.last, grad_branch, fp8_gradients_);
    const bool goes_on = grad_input || wants_before_last(layer_.blocks[block]);
    if (!goes_on && !last.reads_input()) return {};
    const Gradients gradients =
        attends(block)                    ? through_attention(block, last, goes_on)
        : gates_in_fp8(problem_, block)   ? Gradients{through_fp8_gate(block, last, goes_on)}
        : layer_.blocks[block].is_gated() ? Gradients{through_gate(block, last, goes_on)}
                                          : Gradients{through_activation(block, last, goes_on)};
    if (goes_on) through_first(block, gradients, grad_input, static_cast<bool>(sum));
    return grad_input;
  }

  void through_first(int block, const Gradients& gradients, const Buffer& grad_input, bool add) {
    const std::vector<Outputs> outputs = outputs_of(layer_.blocks[block]);
    Buffer grad_memory;
    for (size_t i = 0; i < outputs.size(); ++i) {
      LinearGradient first(planner_, operands_.at(block).first[i], gradients.at(i), fp8_gradients_);
      if (outputs[i].side == kOfMemory) {
        if (first.reads_input()) first.differentiate_weights(memory());
        if (!wanted_.gradients[kMemory]) continue;
        const bool is_there = static_cast<bool>(grad_memory);
        if (!is_there) grad_memory = memory_gradient();
        first.pass_back(grad_memory, is_there);
        continue;
      }
      const bool waits = first.reads_input() && grad_input && !saved_.at(block).branch_input;
      if (first.reads_input() && !waits) first.differentiate_weights(branch_input(block));
      if (grad_input) first.pass_back(grad_input, std::exchange(add, true));
      if (waits) waiting_.push_back(first);
    }
  }

  // A GEMM writes its operands' dtype or float32.
  Buffer memory_gradient() {
    const Tokens& tokens = problem_.sides[kOfMemory];
    return planner_.result("memory gradient", kMemory, tokens.count, problem_.width,
                           tokens.dtype == branch_dtype_ ? branch_dtype_ : DType::kFloat32);
  }

  // The gradient of a first projection's output as that takes it. Its rows are summed for the bias.
  Operand for_first(int block, const Buffer& gradient, const Buffer& grad_bias) {
    if (layer_.blocks[block].first.fp8)
      return {gradient, quantise_gradient(planner_, gradient, grad_bias, sums_)};
    sum_rows(planner_, gradient, grad_bias, sums_);
    return gradient;
  }

  // These four go from a branch's end to the output of its first projection, if it `goes_on`.
  Gradients through_attention(int block, LinearGradient& last, bool goes_on) {
    const SavedBlock& saved = saved_.at(block);
    const std::vector<Outputs> outputs = outputs_of(layer_.blocks[block]);
    BlockAttention attention(planner_, problem_, block, operands_.at(block), saved);
    for (int i = 0; i < std::ssize(outputs) && (goes_on || !saved.context.plain); ++i) {
      if (!attention.restore(i)) attention.project(i, memory(), {}, true);
    }
    const Attended attended =
        saved.context.plain ? Attended{saved.context.plain, saved.softmax, saved.dropped_probs}
                            : attention.attend({}, goes_on);
    last.differentiate_weights({attended.context, saved.context.fp8});
    if (!goes_on) return {};
    const Buffer grad_context = planner_.temporary_like("context gradient", attended.context);
    last.pass_back(grad_context, false);
    const Projected gradients = attention.differentiate(attended, grad_context, wanted_);

    if (const int tag = tag_for(kKeys, outputs.back().side); wanted_.gradients[tag]) {
      const Buffer& own = gradients.at(outputs.size() - 1);
      const Buffer given = planner_.given("keys' gradient", tag, own.rows, own.columns, own.dtype);
      apply_pointwise(planner_, {}, given, own, own);
    }
    attention.differentiate_heads(gradients, sums_);
    const Buffer& grad_bias = operands_.at(block).grad_first_bias;
    Gradients operands;
    for (size_t i = 0; i < outputs.size(); ++i) {
      operands.at(i) = for_first(block, gradients.at(i),
                                 grad_bias.part(problem_.shares_of(block).start(outputs[i].first),
                                                gradients.at(i).columns));
    }
    return operands;
  }

  Operand through_fp8_gate(int block, LinearGradient& last, bool goes_on) {
    const BlockOperands& operands = operands_.at(block);
    Operand product = saved_.at(block).gate_product, hidden = saved_.at(block).hidden;
    const bool repeats = !product || (!hidden && last.reads_input());
    if (repeats) {
      product = inner_rows(block, "product or slope", {}, 2), hidden = inner_rows(block, "hidden");
      project_and_gate(planner_, operands.first[0], branch_input(block), operands.inner, product,
                       hidden);
    }
    last.differentiate_weights(hidden);
    if (!goes_on) return {};
    const Operand grad =
        repeats || wanted_.spends_saved ? product : inner_rows(block, "product gradient", {}, 2);
    differentiate_gate(planner_, last, operands.inner, product, {}, grad);
    return grad;
  }

  Operand through_gate(int block, LinearGradient& last, bool goes_on) {
    const BlockOperands& operands = operands_.at(block);
    const int64_t inner = problem_.inner_widths.at(block);
    const Buffer& saved = saved_.at(block).gate_product.plain;
    const Buffer product = rows("product or slope", saved, 2 * inner, branch_dtype_);
    if (!saved) apply_linear(planner_, operands.first[0], branch_input(block), product, true);
    const Buffer hidden = last.reads_input() ? rows("hidden", {}, inner, branch_dtype_) : Buffer();
    Operand grad;
    if (goes_on) {
      grad = saved && !wanted_.spends_saved ? planner_.temporary_like("product gradient", product)
                                            : product;
      differentiate_gate(planner_, last, operands.inner, product, hidden, grad);
      grad = for_first(block, grad.plain, operands.grad_first_bias);
    } else {
      apply_gate(planner_, operands.inner, product, hidden);
    }
    last.differentiate_weights(hidden);
    return grad;
  }

  Operand through_activation(int block, LinearGradient& last, bool goes_on) {
    const Block& described = layer_.blocks[block];
    const BlockOperands& operands = operands_.at(block);
    const auto room = [&](const char* name) {
      return rows(name, {}, problem_.inner_widths.at(block), branch_dtype_);
    };
    const auto step_to = [&](const Operand& grad) {
      return ActivationGradient{last.grad_output(), operands.last.weight(), operands.inner, grad,
                                operands.grad_first_bias};
    };
    Activated activated{saved_.at(block).hidden, saved_.at(block).product_or_slope};
    const Buffer product = activated.hidden ? Buffer() : activated.product_or_slope;
    if (product && described.last.learns() && !described.is_adapted()) {
      const Buffer hidden = wanted_.spends_saved ? product : room("hidden");
      const Buffer grad = room("product gradient");
      differentiate_and_activate(planner_, step_to(grad), product, hidden, sums_);
      last.differentiate_weights(hidden);
      return grad;
    }
    if (product && described.is_adapted() && last.reads_input()) {
      activated.hidden = room("hidden");
      apply_pointwise(planner_, operands.inner, product, {}, activated.hidden.plain);
    } else if (!activated.hidden && (!product || last.reads_input())) {
      const bool is_relu = operands.inner.activation == Activation::kRelu;
      activated = {inner_rows(block, "hidden"), is_relu ? Buffer() : room("product or slope")};
      activate_block(block, branch_input(block), activated, false, true);
    }
    last.differentiate_weights(activated.hidden);
    if (!goes_on) return {};
    const ActivationGradient step = step_to(inner_rows(block, "product gradient"));
    if (described.is_adapted()) {
      last.pass_back(step.grad_product.plain, false);
      differentiate_activation_alone(planner_, step, activated, sums_);
    } else {
      differentiate_activation(planner_, step, activated, sums_);
    }
    return step.grad_product;
  }

  // Runs the norm before the branch again, unless its output was saved.
  Operand branch_input(int block) {
    Operand& input = saved_.at(block).branch_input;
    if (input) return input;
    const int owner = layer_.norm_first ? block : block - 1;
    input = branch_rows("branch input");
    normalise(planner_, {.weights = operands_.at(owner).norm.weights,
                         .stream = saved_.at(owner).norm_input,
                         .y_as_branch = input.plain});
    return input;
  }

  bool wants(const std::optional<int>& tensor) const {
    return tensor && wanted_.gradients[*tensor];
  }

  bool wants(const Adapter& adapter) const { return wants(adapter.down) || wants(adapter.up); }
  bool wants(const Norm& norm) const { return wants(norm.weight) || wants(norm.bias); }

  template <class Item>
  bool wants(const std::vector<Item>& items) const {
    return std::ranges::any_of(items, [&](const Item& item) { return wants(item); });
  }

  bool wants(const Projection& p) const {
    return wants(p.weights) || wants(p.biases) || wants(p.adapters);
  }

  // Of what a branch reads besides its input, up to its last projection.
  bool wants_before_last(const Block& block) const {
    const Attention* attention = block.attention();
    return wants(block.first) ||
           (attention != nullptr &&
            (wants(attention->head_norms) || wanted_.any_mask(side_of(block)) ||
             (attention->cross && wanted_.gradients[kMemory])));
  }

  // Whether anything before this block's branch wants a gradient.
  bool passes_back(int block) const {
    if (wanted_.gradients[kInput] || (layer_.norm_first && wants(layer_.blocks[block].norm)))
      return true;
    return std::ranges::any_of(std::span(layer_.blocks).first(block), [&](const Block& b) {
      return wants(b.norm) || wants_before_last(b) || wants(b.last) || wants(b.scale) ||
             (b.output_norm && wants(*b.output_norm));
    });
  }

  const Wanted& wanted_;
  VectorSums sums_;
  Fp8WeightGradients fp8_gradients_;
  Buffer grad_input_;
  // First projections whose input was not saved. The norm that made it is about to write it again.
  std::vector<LinearGradient> waiting_;
};

}  // namespace

Plan plan_backward(const Problem& problem, const Wanted& wanted) {
  return Backward(problem, wanted).plan();
}

}  // namespace tileformer::layer
