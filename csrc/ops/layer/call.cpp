#include "ops/layer/call.h"

#include <atomic>

#include "common/recently_used.h"
#include "layer/saved.h"
#include "ops/norm.h"
#include "ops/planning.h"
#include "tuning/host.h"

namespace tileformer::layer {
namespace {

std::atomic<DescriptionParser>& description_parser() {
  static std::atomic<DescriptionParser> parser = nullptr;
  return parser;
}

class Call : TorchMemory {
 public:
  // `tokens` is the input, or the output's gradient. It raises unless the tensors fit them and each
  // other: in a backward too, since autograd does not see an edit through `.data`.
  Call(const Tensor& tokens, ScalarType input_dtype, const Arguments& arguments)
      : arguments_(arguments),
        layer_(*arguments.description),
        shape_(tokens.sizes()),
        input_dtype_(input_dtype) {
    TORCH_CHECK(
        tokens.dim() == 3 && arguments.tensors.size() == layer_.tensor_names.size(),
        "tileformer: a layer takes an input of three axes, and the tensors that it describes");
    const Options& options = arguments.options;
    const Tensor starts = dense(arguments.starts);
    const bool packed = starts.defined();
    problem_ = {.tokens = row_count(tokens),
                .batch = packed ? starts.numel() - 1 : tokens.size(layer_.batch_first ? 0 : 1),
                .length = packed ? options.longest : tokens.size(layer_.batch_first ? 1 : 0),
                .packed = packed,
                .width = tokens.size(2),
                .description = arguments.description,
                .input_dtype = kernel_dtype(input_dtype),
                .autocast = options.autocast_dtype
                                ? std::optional(kernel_dtype(*options.autocast_dtype))
                                : std::nullopt,
                .attention = options.attention,
                .causal = options.causal,
                .gpu = current_gpu()};
    check_device(starts, "the sequences' offsets");
    give(kStarts, starts, at::kInt);
    TORCH_CHECK(arguments.seed || !layer_.has_dropout(), "tileformer: dropout needs a seed");
    give(kSeed, dense(arguments.seed), at::kLong);
    for (int block = 0; block < std::ssize(layer_.blocks); ++block) take_block(block);
  }

  const Problem& problem() const { return problem_; }

  void give(int tag, Tensor tensor, ScalarType dtype) {
    addresses_.at(tag) = address(tensor, dtype);
    given_.at(tag) = std::move(tensor);
  }

  Gradients run(const Plan& plan) && {
    run_or_replay(plan, *this, current_queue());
    return std::move(results_);
  }

 private:
  void take_block(int index) {
    const Block& block = layer_.blocks[index];
    const Tensor& first = arguments_.tensors[block.first.weights[0]];
    const auto* attention = std::get_if<Attention>(&block.inner);
    const int64_t width = problem_.width,
                  inner = attention != nullptr || first.dim() == 0 ? width : first.size(0);
    problem_.inner_widths.at(index) = inner;
    take_projection(block.first, problem_.outputs_of_first(index), width);
    take_projection(block.last, width, inner);
    for (const std::optional<int>& vector : {block.norm.weight, block.norm.bias}) {
      if (vector) take(*vector, {width}, check_norm_dtype);
    }
    if (attention == nullptr) return;
    TORCH_CHECK(attention->heads > 0 && inner % attention->heads == 0,
                "tileformer: an input of shape ", shape_, " cannot be split into ",
                attention->heads, " heads");
    heads_ = attention->heads;
    for (int m = 0; m < kMaskCount; ++m) {
      if (const MaybeTensor& given = arguments_.masks.at(m)) {
        const Tensor mask = resolved(*given);
        problem_.masks.at(m) = layout_of_mask(mask, score_sizes(), arguments_.options.true_keeps);
        give(kFirstMask + m, mask, mask.scalar_type());
      }
    }
  }

  void take_projection(const Projection& projection, int64_t outputs, int64_t inputs) {
    const int64_t each = outputs / std::ssize(projection.weights);
    for (const int weight : projection.weights) take(weight, {each, inputs}, check_dtype);
    for (const int bias : projection.biases) take(bias, {each}, check_dtype);
    result_rows_.at(projection.weights[0]) = outputs;
    if (!projection.biases.empty()) result_rows_.at(projection.biases[0]) = outputs;
  }

  void take(int index, at::IntArrayRef sizes, decltype(&check_dtype) check_beside_input) {
    const Tensor& tensor = arguments_.tensors[index];
    const char* name = layer_.tensor_names[index].c_str();
    check_shape(tensor, name, sizes);
    check_device(tensor, name);
    if (!problem_.autocast) check_beside_input(tensor, name, input_dtype_);
    problem_.dtypes.at(index) = dtype_of(tensor);
    result_rows_.at(index) = sizes[0];
    give(index, dense(tensor), tensor.scalar_type());
  }

  std::array<int64_t, 4> score_sizes() const {
    return {problem_.batch, heads_, problem_.length, problem_.length};
  }

  void* acquire_tensor(const Allocation& allocation) override {
    const int tag = allocation.tag;
    if (allocation.kind == Allocation::Kind::kResult) {
      const Tensor& result = results_.at(tag) = allocate_result(allocation);
      return address(result, result.scalar_type());
    }
    const Tensor& given = given_.at(tag);
    TORCH_CHECK(given.defined() &&
                    (tag >= kFirstMask || std::cmp_greater_equal(given.nbytes(), allocation.bytes)),
                "tileformer: a layer's backward was not given what its forward saved");
    return addresses_.at(tag);
  }

  Tensor allocate_result(const Allocation& allocation) const {
    const int tag = allocation.tag;
    if (tag == kSaved) return allocate({allocation.bytes}, at::kByte);
    const ScalarType dtype = scalar_type(allocation.dtype);
    if (tag == kScoreGradient) return allocate_scores(score_sizes(), dtype);
    at::DimVector sizes(tag < kMostTensors || tag >= kFirstMask ? given_.at(tag).sizes() : shape_);
    if (tag < kMostTensors) sizes[0] = result_rows_.at(tag);
    return allocate(sizes, dtype);
  }

  const Arguments& arguments_;
  const Description& layer_;
  at::IntArrayRef shape_;
  ScalarType input_dtype_;
  int64_t heads_ = 0;
  Problem problem_;
  std::array<Tensor, kTagCount> given_;
  std::array<void*, kTagCount> addresses_{};
  std::array<int64_t, kMostTensors> result_rows_{};  // of a gradient, with all of its parts
  Gradients results_;
};

}  // namespace

void set_description_parser(DescriptionParser parse) { description_parser() = parse; }

std::shared_ptr<const Description> described(std::string_view text) {
  thread_local RecentlyUsed<std::string, std::shared_ptr<const Description>> cache(
      tuning::kCachedDescriptions);
  return cache.get(text, [&] {
    return std::make_shared<const Description>(description_parser().load()(std::string(text)));
  });
}

Forwarded forward(const Tensor& input, const Arguments& arguments, bool saves) {
  thread_local RecentlyUsed<std::pair<Problem, bool>, Plan> plans(tuning::kCachedPlans);
  const OpScope scope(input);
  Call call(input, input.scalar_type(), arguments);
  call.give(kInput, dense(input), input.scalar_type());
  const Problem& problem = call.problem();
  const bool saves_input = saves_input_itself(problem);
  Gradients results = std::move(call).run(
      plans.get(std::pair(problem, saves), [&] { return plan_forward(problem, saves); }));
  return {std::move(results[kOutput]), std::move(results[kSaved]), saves_input};
}

Gradients backward(const Tensor& grad_output, const Tensor& input, ScalarType input_dtype,
                   const Tensor& saved, const Arguments& arguments, Wanted wanted) {
  thread_local RecentlyUsed<std::pair<Problem, Wanted>, Plan> plans(tuning::kCachedPlans);
  const OpScope scope(grad_output);
  Call call(grad_output, input_dtype, arguments);
  const Problem& problem = call.problem();
  call.give(kOutput, dense(grad_output), scalar_type(problem.stream_dtype()));
  call.give(kInput, dense(input), input_dtype);
  // A saved-tensor hook may have given it back in any form.
  const bool in_place = saved.is_contiguous() && is_aligned(saved, kBufferAlignment);
  call.give(kSaved, in_place ? saved : saved.clone(at::MemoryFormat::Contiguous), at::kByte);
  wanted.spends_saved |= !in_place;
  Gradients gradients = std::move(call).run(
      plans.get(std::pair(problem, wanted), [&] { return plan_backward(problem, wanted); }));
  for (int m = 0; m < kMaskCount && gradients[kScoreGradient].defined(); ++m) {
    if (wanted.gradients[kFirstMask + m])
      gradients.at(kFirstMask + m) =
          mask_gradient(gradients[kScoreGradient], or_absent(arguments.masks.at(m)));
  }
  return gradients;
}

}  // namespace tileformer::layer
