#include "ops/narrow_feed_forward.h"

#include <algorithm>

#include "kernels/feed_forward/feed_forward.h"
#include "ops/gemm.h"
#include "ops/gpu.h"

namespace tileformer {
namespace {

namespace ff = feed_forward;

constexpr int64_t kLargestExtent = int64_t{1} << 30;

// For a parameter's gradient, which may have any type.
ff::Target target_for(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {address(tensor, tensor.scalar_type()), dtype_of(tensor)};
}

// Launches passes, and then adds up in one launch whatever they left in shares.
class Passes {
 public:
  Passes(const NarrowFeedForward& block, const Tensor& grad_branch)
      : operands_{.shape = {dtype_of(block.input), static_cast<int>(row_count(block.input)),
                            static_cast<int>(block.up_weight.size(1)),
                            static_cast<int>(block.up_weight.size(0))},
                  .input = address(block.input, block.input.scalar_type()),
                  .up_weight = address(block.up_weight, block.input.scalar_type()),
                  .up_bias = any_vector(block.step.bias),
                  .down_weight = address(block.down_weight, block.input.scalar_type()),
                  .activation = block.step.activation,
                  .dropout = block.step.dropout,
                  .gates = pointer_to<uint32_t, int32_t>(block.gates),
                  .grad_branch = address(grad_branch, block.input.scalar_type()),
                  .allow_tf32 = tf32_allowed()} {}

  void run_by_token(ff::Pass pass, const Tensor& result, bool add = false) {
    const ff::Shape& shape = operands_.shape;
    const DType dtype = own_or_float32(result, shape.dtype);
    const ff::Target target{address(result, dtype), dtype, add};
    const ff::Plan plan = plan_for(pass);
    const ff::Target rows =
        plan.shares == 1 ? target : ff::Target{shares_of(target, plan, shape.tokens, shape.width)};
    launch(pass, {operands_, plan, rows});
  }

  void run_by_unit(const ff::Target& up_weight, const ff::Target& up_bias,
                   const ff::Target& down_weight) {
    const ff::Shape& shape = operands_.shape;
    const ff::Plan plan = plan_for(ff::Pass::kWeightGradients);
    launch(ff::Pass::kWeightGradients,
           {operands_,
            plan,
            {shares_of(up_weight, plan, shape.hidden, shape.width)},
            shares_of(down_weight, plan, shape.hidden, shape.width, true),
            shares_of(up_bias, plan, shape.hidden, 1)});
  }

  void finish() const { ff::launch_share_sums(sums_, current_stream()); }

 private:
  ff::Plan plan_for(ff::Pass pass) const {
    return ff::make_plan(pass, operands_.activation == Activation::kRelu, operands_.shape,
                         gpu().multiProcessorCount);
  }

  // Room for a pass to fill; null for a target that is not wanted.
  float* shares_of(const ff::Target& target, const ff::Plan& plan, int rows, int columns,
                   bool transpose = false) {
    if (target.data == nullptr) return nullptr;
    Tensor& shares = shares_.at(sums_.job_count);
    shares = allocate({plan.shares, rows, columns}, at::kFloat);
    auto* data = pointer_to<float>(shares);
    sums_.jobs[sums_.job_count++] = {data, plan.shares, rows, columns, target, transpose};
    return data;
  }

  static void launch(ff::Pass pass, const ff::PassParams& params) {
    const bool split = params.operands.shape.dtype == DType::kFloat32;
    (split ? ff::launch_float32_pass : ff::launch_half_pass)(pass, params, current_stream());
  }

  ff::Operands operands_;
  ff::ShareSumParams sums_;
  std::array<Tensor, ff::ShareSumParams::kMostJobs> shares_;
};

}  // namespace

bool is_narrow(ScalarType dtype, int64_t tokens, int64_t width, int64_t hidden) {
  return on_hopper() && width % 2 == 0 && width <= ff::widest(kernel_dtype(dtype)) &&
         std::min({tokens, width, hidden}) > 0 && std::max(tokens, hidden) <= kLargestExtent;
}

Tensor narrow_feed_forward(NarrowFeedForward& block, bool save) {
  if (save && block.step.activation == Activation::kRelu) {
    const int words = ff::gate_words(static_cast<int>(block.up_weight.size(0)));
    block.gates = allocate({words, row_count(block.input)}, at::kInt);
  }
  Tensor branch = allocate(block.input.sizes(), block.input.scalar_type());
  Passes passes(block, {});
  passes.run_by_token(ff::Pass::kForward, branch);
  passes.finish();
  return branch;
}

void differentiate_narrow_feed_forward(const NarrowFeedForward& block, const Tensor& grad_branch,
                                       const NarrowGradients& gradients) {
  Passes passes(block, grad_branch);
  if (gradients.up_weight.defined() || gradients.up_bias.defined() ||
      gradients.down_weight.defined()) {
    passes.run_by_unit(target_for(gradients.up_weight), target_for(gradients.up_bias),
                       target_for(gradients.down_weight));
  }
  // Last, since it may overwrite the branch's gradient.
  if (gradients.input.defined()) {
    passes.run_by_token(ff::Pass::kInputGradient, gradients.input, gradients.add_to_input);
  }
  passes.finish();
}

}  // namespace tileformer
