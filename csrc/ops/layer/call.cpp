#include "ops/layer/call.h"

#include <atomic>

#include "common/recently_used.h"
#include "layer/saved.h"
#include "ops/layer/checked_call.h"
#include "tuning/host.h"

namespace tileformer::layer {
namespace {

std::atomic<DescriptionParser>& description_parser() {
  static std::atomic<DescriptionParser> parser = nullptr;
  return parser;
}

// Their tags, in the order of the results.
std::vector<int> returned_keys(const Arguments& arguments) {
  std::vector<int> tags;
  for (const Block& block : arguments.description->blocks) {
    if (arguments.options.returns_keys && block.attention() != nullptr)
      tags.push_back(tag_for(kKeys, side_of(block)));
  }
  return tags;
}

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
  Forwarded forwarded{{std::move(results[kOutput])}, std::move(results[kSaved]), saves_input};
  for (const int tag : returned_keys(arguments))
    forwarded.results.push_back(std::move(results.at(tag)));
  return forwarded;
}

Gradients backward(at::TensorList grads, const Tensor& input, ScalarType input_dtype,
                   const Tensor& saved, const Arguments& arguments, Wanted wanted) {
  thread_local RecentlyUsed<std::pair<Problem, Wanted>, Plan> plans(tuning::kCachedPlans);
  TORCH_CHECK(!wanted.gradients[kCosines] && !wanted.gradients[kSines],
              "tileformer: a fused rotation has no gradient for its cosines and sines");
  const Tensor& grad_output = grads.at(0);
  const OpScope scope(grad_output);
  Call call(grad_output, input_dtype, arguments);
  const Problem& problem = call.problem();
  call.give(kOutput, dense(grad_output), scalar_type(problem.stream_dtype()));
  call.give(kInput, dense(input), input_dtype);
  size_t next = 1;
  for (const int tag : returned_keys(arguments)) {
    const Tensor& grad = grads.at(next++);
    wanted.gradients[tag] = grad.defined();
    call.give(tag, dense(grad), scalar_type(problem.branch_dtype()));
  }
  // A saved-tensor hook may have given it back in any form.
  const bool in_place = saved.is_contiguous() && is_aligned(saved, kBufferAlignment);
  call.give(kSaved, in_place ? saved : saved.clone(at::MemoryFormat::Contiguous), at::kByte);
  wanted.spends_saved |= !in_place;
  Gradients gradients = std::move(call).run(
      plans.get(std::pair(problem, wanted), [&] { return plan_backward(problem, wanted); }));
  for (const Side side : {kOwn, kOfMemory}) {
    const Tensor& scores = gradients.at(tag_for(kScoreGradient, side));
    for (int m = 0; m < kMaskCount && scores.defined(); ++m) {
      if (const int tag = mask_tag(side, m); wanted.gradients[tag])
        gradients.at(tag) = mask_gradient(scores, or_absent(arguments.extra(tag)));
    }
  }
  return gradients;
}

}  // namespace tileformer::layer
