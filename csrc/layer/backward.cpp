// The backward's plan: the forward's steps in reverse, as far as anything wants a gradient. What
// the forward did not save is recomputed.
#include <algorithm>

#include "layer/pass.h"
#include "layer/self_attention.h"
#include "layer/steps/projections.h"

namespace tileformer::layer {
namespace {

class Backward : Pass {
 public:
  Backward(const Problem& problem, const Wanted& wanted)
      : Pass(problem), wanted_(wanted), sums_(planner_) {}

  Plan plan() && {
    const int64_t tokens = problem_.tokens, width = problem_.width;
    const Buffer grad_output =
        planner_.given("output gradient", kOutput, tokens, width, stream_dtype_);
    const Buffer input = saves_input_itself(problem_)
                             ? planner_.given("input", kInput, tokens, width, problem_.input_dtype)
                             : Buffer();
    saved_ = declare_saved(
        planner_, problem_,
        wanted_.spends_saved ? Allocation::Kind::kSpent : Allocation::Kind::kGiven, input);
    if (wanted_.gradients[kInput])
      grad_input_ = planner_.result("input gradient", kInput, tokens, width, stream_dtype_);
    Casts casts(planner_, branch_dtype_);
    prepare_operands(casts, false);
    layer_.norm_first ? norms_before(grad_output) : norms_after(grad_output);
    sums_.finish();
    return std::move(planner_).finish(/*is_training=*/true);
  }

 private:
  // The gradients of the two terms of a residual sum. They are one buffer where they are equal.
  struct Fork {
    Buffer stream;
    Buffer branch;
  };

  // A first projection whose input was not saved. The norm that made it is about to write it again.
  struct Waiting {
    Buffer grad_output;
    Buffer grad_weight;
  };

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
    const int last = block_count() - 1;
    const Buffer separate = room_for_branch(last);
    differentiate_pointwise(
        planner_, {.dropout = operands_.at(last).join.dropout}, {}, grad_output, separate,
        vector_gradient(layer_.blocks[last].last.biases, problem_.width), sums_);
    Fork fork{grad_output, separate ? separate : grad_output};
    for (int block = last; block >= 0; --block) {
      const NormGradientStep step{.grad_y = through_branch(block, fork.branch, {}),
                                  .grad_skip = fork.stream};
      if (!step.grad_y) return;
      if (block == 0) return through_norm(0, step, grad_input_);
      fork = through_norm_and_join(block, block - 1, step, stream_rows("stream gradient"));
    }
  }

  // Absent where the branch's gradient equals the stream's.
  Buffer room_for_branch(int block) {
    const bool differs = operands_.at(block).join.dropout || problem_.is_mixed();
    return differs ? branch_rows("branch gradient") : Buffer();
  }

  // Through the norm of `block`, whose input is the sum that ends `joined`.
  Fork through_norm_and_join(int block, int joined, NormGradientStep step, const Buffer& grad_sum) {
    step.dropout = operands_.at(joined).join.dropout;
    step.grad_branch = room_for_branch(joined);
    step.grad_branch_bias = vector_gradient(layer_.blocks[joined].last.biases, problem_.width);
    through_norm(block, step, grad_sum);
    return {grad_sum, step.grad_branch ? step.grad_branch : grad_sum};
  }

  void through_norm(int block, NormGradientStep step, const Buffer& grad_z) {
    const Norm& norm = layer_.blocks[block].norm;
    step.weights = operands_.at(block).norm;
    step.z = saved_.at(block).norm_input;
    step.statistics = saved_.at(block).norm_statistics;
    step.grad_z = grad_z;
    if (norm.weight) step.grad_weight = vector_gradient({*norm.weight}, problem_.width);
    if (norm.bias) step.grad_bias = vector_gradient({*norm.bias}, problem_.width);
    if (waiting_) step.y_as_branch = branch_rows("branch input");
    differentiate_norm(planner_, step, sums_);
    if (waiting_)
      differentiate_weight(planner_, waiting_->grad_output, step.y_as_branch,
                           waiting_->grad_weight);
    waiting_.reset();
  }

  // Returns the gradient of the branch's input: `sum`, which it is added to, or else a new buffer.
  // It is absent if nothing earlier wants it.
  Buffer through_branch(int block, const Buffer& grad_branch, const Buffer& sum) {
    const Block& described = layer_.blocks[block];
    const Buffer grad_input =
        !passes_back(block) ? Buffer() : branch_rows("branch input gradient", sum);
    const Buffer grad_first =
        weight_gradient(described.first, problem_.outputs_of_first(block), problem_.width);
    const Buffer grad_bias =
        vector_gradient(described.first.biases, problem_.outputs_of_first(block));
    const Buffer grad_last =
        weight_gradient(described.last, problem_.width, problem_.inner_widths.at(block));
    if (is_narrow(block)) {
      differentiate_narrow_block(
          planner_, narrow_block(block, saved_.at(block).branch_input), grad_branch,
          {grad_input, static_cast<bool>(sum), grad_first, grad_bias, grad_last});
      return grad_input;
    }

    const Inner inner{grad_branch, grad_last, grad_bias, grad_input || grad_first || grad_bias};
    const Buffer grad =
        attends(block) ? through_attention(block, inner) : through_activation(block, inner);
    if (grad_first && grad_input && !saved_.at(block).branch_input) {
      waiting_ = {grad, grad_first};
    } else if (grad_first) {
      differentiate_weight(planner_, grad, branch_input(block), grad_first);
    }
    if (grad_input)
      project_gradient(planner_, grad, operands_.at(block).first, grad_input,
                       static_cast<bool>(sum));
    return grad_input;
  }

  // The way from a branch's end to the output of its first projection.
  struct Inner {
    Buffer grad_branch;
    Buffer grad_last_weight;
    Buffer grad_first_bias;
    bool is_wanted;  // otherwise only the last weight's gradient may be
  };

  Buffer through_attention(int block, const Inner& inner) {
    const bool is_wanted = inner.is_wanted || wanted_.any_mask();
    if (!is_wanted && !inner.grad_last_weight) return {};
    const BlockOperands& operands = operands_.at(block);
    const SavedBlock& saved = saved_.at(block);
    SelfAttention attention(planner_, problem_, block, operands.inner.dropout);
    const Attended attended = saved.context
                                  ? Attended{saved.context, saved.softmax, saved.dropped_probs}
                                  : attention.attend(saved.qkv, {}, is_wanted);
    differentiate_weight(planner_, inner.grad_branch, attended.context, inner.grad_last_weight);
    if (!is_wanted) return {};
    const Buffer grad_context = planner_.temporary_like("context gradient", attended.context);
    project_gradient(planner_, inner.grad_branch, operands.last, grad_context, false);
    const Buffer grad_qkv = attention.differentiate(saved.qkv, attended, grad_context, wanted_);
    sum_rows(planner_, grad_qkv, inner.grad_first_bias, sums_);
    return grad_qkv;
  }

  Buffer through_activation(int block, const Inner& inner) {
    if (!inner.is_wanted && !inner.grad_last_weight) return {};
    const BlockOperands& operands = operands_.at(block);
    const auto room = [&](const char* name) {
      return rows(name, {}, problem_.inner_widths.at(block), branch_dtype_);
    };
    const ActivationGradient step{inner.grad_branch, operands.last, operands.inner,
                                  room("product gradient"), inner.grad_first_bias};
    Activated activated{saved_.at(block).hidden, saved_.at(block).product_or_slope};
    if (const Buffer& product = activated.product_or_slope; product && !activated.hidden) {
      const Buffer hidden = wanted_.spends_saved ? product : room("hidden");
      differentiate_and_activate(planner_, step, product, hidden, sums_);
      differentiate_weight(planner_, inner.grad_branch, hidden, inner.grad_last_weight);
      return step.grad_product;
    }
    if (!activated.hidden) {
      const bool gated = operands.inner.activation == Activation::kRelu;
      activated = {room("hidden"), gated ? Buffer() : room("product or slope")};
      activate(planner_, branch_input(block), operands.first, operands.inner, activated, false);
    }
    differentiate_weight(planner_, inner.grad_branch, activated.hidden, inner.grad_last_weight);
    if (inner.is_wanted) differentiate_activation(planner_, step, activated, sums_);
    return step.grad_product;
  }

  // Runs the norm before the branch again, unless its output was saved.
  Buffer branch_input(int block) {
    Buffer& input = saved_.at(block).branch_input;
    if (input) return input;
    const int owner = layer_.norm_first ? block : block - 1;
    input = branch_rows("branch input");
    normalise(planner_, {.weights = operands_.at(owner).norm,
                         .stream = saved_.at(owner).norm_input,
                         .y_as_branch = input});
    return input;
  }

  bool wants(const std::vector<int>& tensors) const {
    return std::ranges::any_of(tensors, [&](int tensor) { return wanted_.gradients[tensor]; });
  }

  bool wants(const Norm& norm) const {
    return (norm.weight && wanted_.gradients[*norm.weight]) ||
           (norm.bias && wanted_.gradients[*norm.bias]);
  }

  // Whether anything before this block's branch wants a gradient.
  bool passes_back(int block) const {
    if (wanted_.gradients[kInput] || (layer_.norm_first && wants(layer_.blocks[block].norm)))
      return true;
    for (int earlier = 0; earlier < block; ++earlier) {
      const Block& b = layer_.blocks[earlier];
      if (wants(b.norm) || wants(b.first.weights) || wants(b.first.biases) ||
          wants(b.last.weights) || wants(b.last.biases) ||
          (attends(earlier) && wanted_.any_mask())) {
        return true;
      }
    }
    return false;
  }

  // These two are absent unless a part is wanted. Autograd converts a gradient to its tensor's
  // dtype.
  Buffer vector_gradient(const std::vector<int>& parts, int64_t size) {
    return wants(parts) ? planner_.result("vector gradient", parts[0], size, 1, common_dtype(parts))
                        : Buffer();
  }

  // A GEMM writes its operands' dtype or float32.
  Buffer weight_gradient(const Projection& projection, int64_t rows, int64_t columns) {
    if (!wants(projection.weights)) return {};
    const DType dtype =
        common_dtype(projection.weights) == branch_dtype_ ? branch_dtype_ : DType::kFloat32;
    return planner_.result("weight gradient", projection.weights[0], rows, columns, dtype);
  }

  DType common_dtype(const std::vector<int>& parts) const {
    const DType first = problem_.dtypes.at(parts[0]);
    const bool agree =
        std::ranges::all_of(parts, [&](int part) { return problem_.dtypes.at(part) == first; });
    return agree ? first : DType::kFloat32;
  }

  const Wanted& wanted_;
  VectorSums sums_;
  Buffer grad_input_;
  std::optional<Waiting> waiting_;
};

}  // namespace

Plan plan_backward(const Problem& problem, const Wanted& wanted) {
  return Backward(problem, wanted).plan();
}

}  // namespace tileformer::layer
