// A node in Python would wrap and unwrap every tensor twice, and take the GIL in the backward.
#include "ops/layer/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "ops/gradients.h"

namespace tileformer::layer {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The context holds IValues. Compiled autograd takes only plain ones, and compiles again for any
// change but in an integer.
constexpr const char* kDescriptionKey = "description";
constexpr const char* kSettingsKey = "settings";
constexpr const char* kLongestKey = "longest";
constexpr const char* kSpentKey = "spent";

// What the backward must know of its forward, in one word.
struct Settings {
  AttentionKind attention;
  bool causal;
  bool true_keeps;
  ScalarType autocast_dtype;  // undefined for none
  ScalarType input_dtype;
  std::array<bool, kMaskCount> mask_has_edge;
  bool is_hooked;  // a saved-tensor hook has had the saved bytes
};

// The saved variables are the description's tensors, and then these.
enum Extra : uint8_t {
  kMasks,
  kSeedVariable = kMaskCount,
  kStartsVariable,
  kInputVariable,
  kBytes,
  kExtraCount
};

// A projection's parts have one gradient, under the first one's tag.
void split_parts(const std::vector<int>& parts, Gradients& gradients) {
  if (parts.size() < 2 || !gradients.at(parts[0]).defined()) return;
  const Tensor whole = std::move(gradients.at(parts[0]));
  at::DimVector sizes(whole.sizes());
  sizes[0] /= std::ssize(parts);
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    gradients.at(parts[part]) =
        view_of(whole, sizes, whole.strides(), part * sizes[0] * whole.stride(0));
  }
}

class Differentiation {
 public:
  explicit Differentiation(AutogradContext& context)
      : context_(context),
        variables_(context.get_saved_variables()),
        count_(variables_.size() - kExtraCount),
        settings_(std::bit_cast<Settings>(context.saved_data.at(kSettingsKey).toInt())),
        needed_(1 + count_ + kMaskCount) {
    TORCH_CHECK(context.saved_data.count(kSpentKey) == 0,
                "tileformer: a backward that failed has overwritten this layer's saved tensors; "
                "run the forward again");
    for (size_t i = 0, edge = 0; i < needed_.size(); ++i)
      needed_[i] = has_edge(i) && context.needs_input_grad(edge++);
  }

  // One for each argument of the forward.
  variable_list run(const Tensor& grad_output) && {
    variable_list all = kernels_take(grad_output) ? on_kernels(grad_output)
                                                  : by_reference(grad_output),
                  gradients;
    gradients.reserve(all.size() + 1);
    for (size_t i = 0; i < all.size(); ++i) {
      if (has_edge(i)) gradients.push_back(std::move(all[i]));
    }
    gradients.emplace_back();  // for the call
    return gradients;
  }

 private:
  // These count the input, the tensors and the masks.
  bool has_edge(size_t i) const {
    return i <= count_ || settings_.mask_has_edge.at(i - count_ - 1);
  }

  const Tensor& extra(int which) const { return variables_[count_ + which]; }
  std::string_view description() const {
    return context_.saved_data.at(kDescriptionKey).toStringView();
  }

  Options options() const {
    const bool autocasts = settings_.autocast_dtype != ScalarType::Undefined;
    return {settings_.attention, settings_.causal, settings_.true_keeps,
            autocasts ? MaybeDtype(settings_.autocast_dtype) : std::nullopt,
            context_.saved_data.at(kLongestKey).toInt()};
  }

  // Compiled autograd, under which no node is current, has its own plans for its inputs.
  bool spend_saved() {
    if (settings_.is_hooked) return is_sole_owner(extra(kBytes));
    if (!torch::autograd::get_current_node() ||
        torch::autograd::get_current_graph_task_keep_graph())
      return false;
    context_.saved_data[kSpentKey] = true;
    return true;
  }

  variable_list on_kernels(const Tensor& grad_output) {
    const Arguments arguments{described(description()),
                              at::TensorList(variables_).slice(0, count_),
                              {maybe(extra(kMasks)), maybe(extra(kMasks + 1))},
                              maybe(extra(kStartsVariable)),
                              maybe(extra(kSeedVariable)),
                              options()};
    Gradients gradients = backward(grad_output, extra(kInputVariable), settings_.input_dtype,
                                   extra(kBytes), arguments, Wanted::of(needed_, spend_saved()));
    for (const Block& block : arguments.description->blocks) {
      split_parts(block.first.weights, gradients);
      split_parts(block.first.biases, gradients);
    }
    variable_list all(needed_.size());
    for (size_t i = 0; i < all.size(); ++i) {
      if (needed_[i]) all[i] = std::move(gradients.at(tag_of_argument(i, all.size())));
    }
    return all;
  }

  variable_list by_reference(const Tensor& grad_output) const {
    std::vector<MaybeTensor> tensors(count_ + kMaskCount);
    std::transform(variables_.begin(), variables_.begin() + std::ssize(tensors), tensors.begin(),
                   maybe);
    const Tensor& input = extra(kInputVariable).defined() ? extra(kInputVariable) : extra(kBytes);
    const auto gradients = immortal<Reference>()(grad_output, input, std::string(description()),
                                                 tensors, needed_, maybe(extra(kStartsVariable)),
                                                 maybe(extra(kSeedVariable)), options());
    variable_list all(gradients.size());
    std::ranges::transform(gradients, all.begin(), or_absent);
    return all;
  }

  AutogradContext& context_;
  variable_list variables_;
  size_t count_;  // of the description's tensors
  Settings settings_;
  std::vector<bool> needed_;
};

struct LayerCall {
  std::string_view description;
  const Arguments& arguments;
};

}  // namespace

struct Layer : torch::autograd::Function<Layer> {
  // `edges` is the input, the tensors, and any masks that need a gradient.
  static Tensor forward(AutogradContext* context, at::TensorList edges, const LayerCall& call) {
    const auto& [description, tensors, masks, starts, seed, options] = call.arguments;
    Forwarded results = layer::forward(edges[0], call.arguments, true);
    variable_list variables;
    variables.reserve(tensors.size() + kExtraCount);
    for (const Tensor& tensor : tensors) variables.push_back(saveable(tensor));
    for (const MaybeTensor& tensor : {masks[0], masks[1], seed, starts})
      variables.push_back(saveable(or_absent(tensor)));
    variables.push_back(results.saves_input ? saveable(edges[0]) : Tensor());
    variables.push_back(std::move(results.saved));
    context->save_for_backward(std::move(variables));
    context->saved_data[kDescriptionKey] = call.description;
    context->saved_data[kLongestKey] = options.longest;
    context->saved_data[kSettingsKey] =
        std::bit_cast<int64_t>(Settings{options.attention,
                                        options.causal,
                                        options.true_keeps,
                                        options.autocast_dtype.value_or(ScalarType::Undefined),
                                        edges[0].scalar_type(),
                                        {requires_grad(masks[0]), requires_grad(masks[1])},
                                        at::SavedTensorDefaultHooks::get_hooks().has_value()});
    return std::move(results.output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return Differentiation(*context).run(grad_outputs[0]);
  }
};

Tensor run_layers(Tensor input, const std::vector<std::string_view>& descriptions,
                  const std::vector<std::vector<Tensor>>& tensors, MaybeMasks masks,
                  const MaybeTensor& starts, const Options& options) {
  bool has_own_masks = false;
  for (size_t index = 0; index < descriptions.size(); ++index) {
    const std::string_view text = descriptions[index];
    auto description = described(text);
    c10::SmallVector<Tensor, 1 + kMostTensors + kMaskCount> edges{input};
    const at::TensorList own = tensors.at(index);
    if (at::GradMode::is_enabled()) {
      edges.append(own.begin(), own.end());
      for (const MaybeTensor& mask : masks) {
        if (requires_grad(mask)) edges.push_back(or_absent(mask));
      }
    }
    const bool records = at::GradMode::is_enabled() && std::ranges::any_of(edges, requires_grad);
    if (records && !std::exchange(has_own_masks, true)) masks = masks_to_save(std::move(masks));
    const MaybeTensor seed =
        description->has_dropout() ? MaybeTensor(draw_seed(input)) : MaybeTensor();
    const Arguments arguments{std::move(description), own, masks, starts, seed, options};
    input = records ? Layer::apply(at::TensorList(edges), LayerCall{text, arguments})
                    : forward(input, arguments, false).output;
  }
  return input;
}

}  // namespace tileformer::layer
