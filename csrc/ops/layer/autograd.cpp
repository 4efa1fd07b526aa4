// A node in Python would wrap and unwrap every tensor twice, and take the GIL in the backward.
#include "ops/layer/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/zeros.h>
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
constexpr const char* kOutputKey = "output";  // its dtype and sizes, if there are other results

// What the backward must know of its forward, in one word.
struct Settings {
  AttentionKind attention;
  std::array<bool, kSideCount> causal;
  bool true_keeps;
  ScalarType autocast_dtype;  // undefined for none
  ScalarType input_dtype;
  uint8_t extra_edges;  // a bit for each extra tensor that needs a gradient
  bool is_hooked;       // a saved-tensor hook has had the saved bytes
};

// The saved variables are the description's tensors, the extra ones, and then these.
enum Variable : uint8_t {
  kSeedVariable = kExtraCount,
  kStartsVariable,  // by side
  kInputVariable = kStartsVariable + kSideCount,
  kBytes,
  kVariableCount
};

// A projection's parts have one gradient, under the tag of the first that is there.
template <class Part>
void split_parts(const std::vector<Part>& parts, const Projection& projection,
                 at::TensorList tensors, Gradients& gradients) {
  Tensor whole;
  int64_t end = 0;
  for (size_t part = 0; part < parts.size() && parts.size() > 1; ++part) {
    const int64_t rows = tensors[projection.weights[part]].size(0),
                  first = std::exchange(end, end + rows);
    const std::optional<int> tag = parts[part];
    if (!tag) continue;
    if (!whole.defined()) whole = std::move(gradients.at(*tag));
    if (!whole.defined()) return;
    at::DimVector sizes(whole.sizes());
    sizes[0] = rows;
    gradients.at(*tag) = view_of(whole, sizes, whole.strides(), first * whole.stride(0));
  }
}

class Differentiation {
 public:
  explicit Differentiation(AutogradContext& context)
      : context_(context),
        variables_(context.get_saved_variables()),
        count_(variables_.size() - kVariableCount),
        settings_(std::bit_cast<Settings>(context.saved_data.at(kSettingsKey).toInt())),
        needed_(1 + count_ + kExtraCount) {
    TORCH_CHECK(context.saved_data.count(kSpentKey) == 0,
                "tileformer: a backward that failed has overwritten this layer's saved tensors; "
                "run the forward again");
    for (size_t i = 0, edge = 0; i < needed_.size(); ++i)
      needed_[i] = has_edge(i) && context.needs_input_grad(edge++);
  }

  // One for each argument of the forward.
  variable_list run(variable_list grads) && {
    if (!grads[0].defined()) grads[0] = zeros_like_output();
    const bool are_plain = std::ranges::all_of(
        grads, [](const Tensor& grad) { return !grad.defined() || kernels_take(grad); });
    variable_list all = are_plain ? on_kernels(grads) : by_reference(grads), gradients;
    gradients.reserve(all.size() + 1);
    for (size_t i = 0; i < all.size(); ++i) {
      if (has_edge(i)) gradients.push_back(std::move(all[i]));
    }
    gradients.emplace_back();  // for the call
    return gradients;
  }

 private:
  // These count the input, the tensors and the extra ones.
  bool has_edge(size_t i) const {
    return i <= count_ || (settings_.extra_edges >> (i - count_ - 1) & 1U) != 0;
  }

  const Tensor& variable(int which) const { return variables_[count_ + which]; }
  std::string_view description() const {
    return context_.saved_data.at(kDescriptionKey).toStringView();
  }

  Options options(const variable_list& grads) const {
    const bool autocasts = settings_.autocast_dtype != ScalarType::Undefined;
    return {settings_.attention,
            settings_.causal,
            settings_.true_keeps,
            autocasts ? MaybeDtype(settings_.autocast_dtype) : std::nullopt,
            grads.size() > 1,
            std::bit_cast<decltype(Options::longest)>(context_.saved_data.at(kLongestKey).toInt())};
  }

  Starts starts() const {
    return {maybe(variable(kStartsVariable)), maybe(variable(kStartsVariable + 1))};
  }

  Tensor zeros_like_output() const {
    const std::vector<int64_t> form = context_.saved_data.at(kOutputKey).toIntVector();
    return at::zeros(at::IntArrayRef(form).slice(1),
                     variable(kBytes).options().dtype(static_cast<ScalarType>(form[0])));
  }

  // Compiled autograd, under which no node is current, has its own plans for its inputs.
  bool spend_saved() {
    if (settings_.is_hooked) return is_sole_owner(variable(kBytes));
    if (!torch::autograd::get_current_node() ||
        torch::autograd::get_current_graph_task_keep_graph())
      return false;
    context_.saved_data[kSpentKey] = true;
    return true;
  }

  variable_list on_kernels(const variable_list& grads) {
    Arguments arguments{described(description()),
                        at::TensorList(variables_).slice(0, count_),
                        {},
                        starts(),
                        maybe(variable(kSeedVariable)),
                        options(grads)};
    std::ranges::transform(at::TensorList(variables_).slice(count_, kExtraCount),
                           arguments.extras.begin(), maybe);
    Gradients gradients = backward(grads, variable(kInputVariable), settings_.input_dtype,
                                   variable(kBytes), arguments, Wanted::of(needed_, spend_saved()));
    for (const Block& block : arguments.description->blocks) {
      split_parts(block.first.weights, block.first, arguments.tensors, gradients);
      split_parts(block.first.biases, block.first, arguments.tensors, gradients);
    }
    variable_list all(needed_.size());
    for (size_t i = 0; i < all.size(); ++i) {
      if (needed_[i]) all[i] = std::move(gradients.at(tag_of_argument(i, all.size())));
    }
    return all;
  }

  variable_list by_reference(const variable_list& grads) const {
    std::vector<MaybeTensor> given(grads.size()), tensors(count_ + kExtraCount);
    std::ranges::transform(grads, given.begin(), maybe);
    std::transform(variables_.begin(), variables_.begin() + std::ssize(tensors), tensors.begin(),
                   maybe);
    const Tensor& input = variable(variable(kInputVariable).defined() ? kInputVariable : kBytes);
    const auto gradients =
        immortal<Reference>()(given, input, std::string(description()), tensors, needed_, starts(),
                              maybe(variable(kSeedVariable)), options(grads));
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

void own_masks(Extras& extras) {
  for (const Side side : {kOwn, kOfMemory}) {
    MaybeTensor* const masks = &extras.at(mask_tag(side, 0) - kFirstMask);
    std::ranges::move(masks_to_save({masks[0], masks[1]}), masks);
  }
}

}  // namespace

struct Layer : torch::autograd::Function<Layer> {
  // `edges` is the input, the tensors, and any extra ones that need a gradient.
  static variable_list forward(AutogradContext* context, at::TensorList edges,
                               const LayerCall& call) {
    const auto& [description, tensors, extras, starts, seed, options, part, held] = call.arguments;
    Forwarded forwarded = layer::forward(edges[0], call.arguments, true);
    variable_list variables;
    variables.reserve(tensors.size() + kVariableCount);
    for (const Tensor& tensor : tensors) variables.push_back(saveable(tensor));
    unsigned extra_edges = 0;
    for (size_t i = 0; i < kExtraCount; ++i) {
      variables.push_back(saveable(or_absent(extras.at(i))));
      extra_edges |= requires_grad(extras.at(i)) ? 1U << i : 0U;
    }
    for (const MaybeTensor& tensor : {seed, starts[0], starts[1]})
      variables.push_back(saveable(or_absent(tensor)));
    variables.push_back(forwarded.saves_input ? saveable(edges[0]) : Tensor());
    variables.push_back(std::move(forwarded.saved));
    context->save_for_backward(std::move(variables));
    context->saved_data[kDescriptionKey] = call.description;
    context->saved_data[kLongestKey] = std::bit_cast<int64_t>(options.longest);
    context->saved_data[kSettingsKey] = std::bit_cast<int64_t>(Settings{
        options.attention, options.causal, options.true_keeps,
        options.autocast_dtype.value_or(ScalarType::Undefined), edges[0].scalar_type(),
        static_cast<uint8_t>(extra_edges), at::SavedTensorDefaultHooks::get_hooks().has_value()});
    if (const Tensor& output = forwarded.results[0]; forwarded.results.size() > 1) {
      context->set_materialize_grads(false);  // a loss seldom reads the keys
      context->saved_data[kOutputKey] = std::vector{static_cast<int64_t>(output.scalar_type()),
                                                    output.size(0), output.size(1), output.size(2)};
    }
    return std::move(forwarded.results);
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    return Differentiation(*context).run(std::move(grads));
  }
};

std::vector<Tensor> run_layers(Tensor input, const std::vector<std::string_view>& descriptions,
                               const std::vector<std::vector<Tensor>>& tensors, Extras extras,
                               const Starts& starts, const Options& options) {
  constexpr size_t kUsualEdges = 32;
  bool has_own_masks = false;
  std::vector<Tensor> results{std::move(input)};
  for (size_t index = 0; index < descriptions.size(); ++index) {
    const std::string_view text = descriptions[index];
    auto description = described(text);
    c10::SmallVector<Tensor, kUsualEdges> edges{results[0]};
    const at::TensorList own = tensors.at(index);
    if (at::GradMode::is_enabled()) {
      edges.append(own.begin(), own.end());
      for (const MaybeTensor& extra : extras) {
        if (requires_grad(extra)) edges.push_back(or_absent(extra));
      }
    }
    const bool records = at::GradMode::is_enabled() && std::ranges::any_of(edges, requires_grad);
    if (records && !std::exchange(has_own_masks, true)) own_masks(extras);
    const MaybeTensor seed = description->seeds > 0
                                 ? MaybeTensor(draw_seed(edges[0], description->seeds))
                                 : MaybeTensor();
    const Arguments arguments{std::move(description), own, extras, starts, seed, options};
    results = records ? Layer::apply(at::TensorList(edges), LayerCall{text, arguments})
                      : forward(edges[0], arguments, false).results;
  }
  return results;
}

}  // namespace tileformer::layer
