// The layer's autograd function. One written in Python would wrap and unwrap some sixty tensors a
// step, and take the GIL in the backward.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bitset>
#include <utility>

#include "ops/gradients.h"
#include "ops/layer/layer.h"

namespace tileformer::layer {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using SlotSet = std::bitset<kSavedCount>;

// The context holds IValues. Compiled autograd takes only plain ones, compiles again for any change
// in a list, and would keep a listed tensor for good.
constexpr const char* kOptionsKey = "options";
constexpr const char* kAutocastKey = "autocast";
constexpr const char* kLongestKey = "longest";
constexpr const char* kOwnKey = "own";

// Where each group starts among the saved variables. Those before the seed can take a gradient.
constexpr size_t kFirstMask = kParameterCount;
constexpr size_t kSeed = kFirstMask + kMaskCount;
constexpr size_t kStarts = kSeed + 1;
constexpr size_t kFirstSaved = kStarts + 1;

MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : MaybeTensor();
}

template <size_t kCount>
std::array<MaybeTensor, kCount> group(const variable_list& variables, size_t first) {
  std::array<MaybeTensor, kCount> tensors;
  for (size_t i = 0; i < kCount; ++i) tensors.at(i) = maybe(variables[first + i]);
  return tensors;
}

template <class Visit>
void for_each_listed_option(Options& o, Visit visit) {
  visit(o.heads), visit(o.batch_first), visit(o.norm_first), visit(o.causal);
  visit(o.save_memory), visit(o.activation), visit(o.attention);
  for (double& eps : o.eps) visit(eps);
  for (double& rate : o.dropout) visit(rate);
}

void save_options(AutogradContext& context, Options options) {
  c10::List<double> numbers;
  numbers.reserve(sizeof(Options) / sizeof(int32_t));
  for_each_listed_option(options,
                         [&](auto value) { numbers.push_back(static_cast<double>(value)); });
  context.saved_data[kOptionsKey] = numbers;
  context.saved_data[kLongestKey] = options.longest;
  context.saved_data[kAutocastKey] = options.autocast_dtype.value_or(ScalarType::Undefined);
}

Options saved_options(const AutogradContext& context) {
  Options options{.longest = context.saved_data.at(kLongestKey).toInt()};
  const c10::IValue* next = context.saved_data.at(kOptionsKey).toListRef().data();
  for_each_listed_option(options,
                         [&]<class T>(T& value) { value = static_cast<T>(next++->toDouble()); });
  const ScalarType autocast = context.saved_data.at(kAutocastKey).toScalarType();
  if (autocast != ScalarType::Undefined) options.autocast_dtype = autocast;
  return options;
}

// Notes the tensors that nobody else can reach, unless a hook wants to see them.
void save_tensors(AutogradContext& context, const Arguments& arguments, SavedTensors saved) {
  variable_list variables;
  variables.reserve(kFirstSaved + kSavedCount);
  const auto add = [&](Tensor tensor) {  // autograd saves none that inference_mode made
    variables.push_back(tensor.defined() && tensor.is_inference() ? tensor.clone()
                                                                  : std::move(tensor));
  };
  for (const auto& tensor : arguments.parameters) add(tensor.value_or(Tensor()));
  for (const auto& tensor : arguments.masks) add(tensor.value_or(Tensor()));
  add(arguments.seed.value_or(Tensor()));
  add(arguments.starts.value_or(Tensor()));
  const bool hooked = at::SavedTensorDefaultHooks::get_hooks().has_value();
  SlotSet own;
  for (size_t i = 0; i < kSavedCount; ++i) {
    own[i] = !hooked && saved.at(i).defined() && is_sole_owner(saved.at(i));
    add(std::move(saved.at(i)));
  }
  context.save_for_backward(std::move(variables));
  context.saved_data[kOwnKey] = static_cast<int64_t>(own.to_ulong());
}

// Autograd holds saved variables until the whole backward has returned. So a last backward takes
// the memory out of the layer's own ones, to free it piece by piece. Compiled autograd, under which
// no node is current, frees its inputs itself.
SavedTensors take_saved(const AutogradContext& context, variable_list& variables) {
  const bool last = torch::autograd::get_current_node() != nullptr &&
                    !torch::autograd::get_current_graph_task_keep_graph();
  const SlotSet own(last ? context.saved_data.at(kOwnKey).toInt() : 0);
  SavedTensors saved;
  for (size_t i = 0; i < kSavedCount; ++i) {
    Tensor variable = std::move(variables[kFirstSaved + i]);
    TORCH_CHECK(!variable.defined() || variable.has_storage(),
                "tileformer: a backward that failed has freed this layer's saved tensors; run the "
                "forward again");
    saved.at(i) = own[i] ? variable.tensor_data() : variable;
    if (own[i])
      variable.unsafeGetTensorImpl()->release_storage_and_set_meta_custom_data_ptr_error_msg_({});
  }
  return saved;
}

// Never destroyed, since it holds a Python function, and Python has ended by then.
ReferenceBackward& reference_backward() {
  static auto* const backward = new ReferenceBackward;
  return *backward;
}

struct Settings {
  const Arguments& arguments;
  const Options& options;
};

// One backward. Its results are the input's gradient, and one for each parameter and mask.
class Differentiation {
 public:
  explicit Differentiation(AutogradContext& context)
      : context_(context),
        variables_(context.get_saved_variables()),
        options_(saved_options(context)) {
    size_t edge = 0;
    needed_[0] = context.needs_input_grad(edge++);
    for (size_t slot = 0; slot < kSeed; ++slot) {
      needed_[1 + slot] = variables_[slot].defined() && context.needs_input_grad(edge++);
    }
  }

  // One for each argument of the forward.
  variable_list run(const Tensor& grad_output) {
    Results results =
        kernels_take(grad_output) ? on_kernels(grad_output) : by_reference(grad_output);
    variable_list gradients;
    gradients.reserve(results.size() + 1);
    for (size_t i = 0; i < results.size(); ++i) {
      if (i == 0 || variables_[i - 1].defined()) gradients.push_back(std::move(results.at(i)));
    }
    gradients.emplace_back();  // for `call`
    return gradients;
  }

 private:
  using Results = std::array<Tensor, 1 + kSeed>;

  Results on_kernels(const Tensor& grad_output) {
    Wanted wanted{};
    wanted[kInput] = needed_[0];
    for (size_t slot = 0; slot < kSeed; ++slot) {
      if (needed_[1 + slot]) wanted.at(slot < kFirstMask ? slot : kMasks) = true;
    }
    const Arguments arguments{group<kParameterCount>(variables_, 0),
                              group<kMaskCount>(variables_, kFirstMask), maybe(variables_[kStarts]),
                              maybe(variables_[kSeed])};
    Gradients gradients =
        backward(grad_output, arguments, options_, take_saved(context_, variables_), wanted);
    Results results{std::move(gradients[kInput])};
    for (size_t slot = 0; slot < kSeed; ++slot) {
      if (!needed_[1 + slot]) continue;
      results.at(1 + slot) = slot < kFirstMask ? std::move(gradients.at(slot))
                                               : mask_gradient(gradients[kMasks], variables_[slot]);
    }
    return results;
  }

  Results by_reference(const Tensor& grad_output) const {
    const auto tensors = group<kSeed>(variables_, 0);
    std::vector<bool> wanted(needed_.size());
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = needed_[i];
    const Saved input = options_.norm_first ? kNorm1Input : kAttentionInput;
    const std::vector<MaybeTensor> gradients = reference_backward()(
        grad_output, variables_[kFirstSaved + input], {tensors.begin(), tensors.end()}, wanted,
        maybe(variables_[kStarts]), maybe(variables_[kSeed]), options_);
    Results results;
    for (size_t i = 0; i < results.size(); ++i) results.at(i) = gradients.at(i).value_or(Tensor());
    return results;
  }

  const AutogradContext& context_;
  variable_list variables_;
  Options options_;
  std::bitset<1 + kSeed> needed_;
};

struct EncoderLayer : torch::autograd::Function<EncoderLayer> {
  // `edges` is the input, and then whichever parameters and masks are present.
  static Tensor forward(AutogradContext* context, at::TensorList edges, const Settings& call) {
    auto [output, saved] = layer::forward(edges[0], call.arguments, call.options, true);
    save_tensors(*context, call.arguments, std::move(saved));
    save_options(*context, call.options);
    return std::move(output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return Differentiation(*context).run(grad_outputs[0]);
  }
};

}  // namespace

void set_reference_backward(ReferenceBackward backward) {
  reference_backward() = std::move(backward);
}

Tensor apply(const Tensor& input, MaybeParameters parameters, MaybeMasks masks, MaybeTensor starts,
             const Options& options, bool differentiable) {
  const bool drops = options.dropout != decltype(options.dropout){};
  const Arguments arguments{std::move(parameters), std::move(masks), std::move(starts),
                            drops ? MaybeTensor(draw_seed(input)) : MaybeTensor()};
  if (!differentiable) return std::get<0>(forward(input, arguments, options, false));

  c10::SmallVector<Tensor, 1 + kSeed> edges{input};
  const auto add_present = [&](const auto& tensors) {
    for (const MaybeTensor& tensor : tensors) {
      if (tensor) edges.push_back(*tensor);
    }
  };
  add_present(arguments.parameters);
  add_present(arguments.masks);
  return EncoderLayer::apply(at::TensorList(edges), Settings{arguments, options});
}

}  // namespace tileformer::layer
