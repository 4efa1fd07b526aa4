// The layer's autograd function. One written in Python would wrap and unwrap some sixty tensors a
// step, and take the GIL in the backward.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <bit>

#include "ops/gradients.h"
#include "ops/layer/layer.h"

namespace tileformer::layer {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The context holds IValues, and compiled autograd takes only plain ones.
using OptionWords = std::array<int64_t, sizeof(Options) / sizeof(int64_t)>;
constexpr const char* kOptionsKey = "options";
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

// Autograd holds saved variables until the whole backward has returned. So unless a hook wants to
// see them, the tensors that nobody else can reach are held apart, to be freed one by one.
void save(AutogradContext& context, const Arguments& arguments, SavedTensors saved) {
  variable_list variables;
  variables.reserve(kFirstSaved + kSavedCount);
  for (const auto& tensor : arguments.parameters) variables.push_back(tensor.value_or(Tensor()));
  for (const auto& tensor : arguments.masks) variables.push_back(tensor.value_or(Tensor()));
  variables.push_back(arguments.seed.value_or(Tensor()));
  variables.push_back(arguments.starts.value_or(Tensor()));
  const bool hooked = at::SavedTensorDefaultHooks::get_hooks().has_value();
  c10::List<MaybeTensor> own;
  own.reserve(kSavedCount);
  for (Tensor& tensor : saved) {
    const bool apart = !hooked && tensor.defined() && is_sole_owner(tensor);
    own.push_back(apart ? MaybeTensor(tensor) : MaybeTensor());
    variables.push_back(apart ? Tensor() : std::move(tensor));
  }
  context.save_for_backward(std::move(variables));
  context.saved_data[kOwnKey] = own;
}

SavedTensors take_saved(AutogradContext& context, variable_list& variables) {
  const auto entry = context.saved_data.find(kOwnKey);
  TORCH_CHECK(entry != context.saved_data.end(),
              "tileformer: a backward that failed has freed this layer's saved tensors; run the "
              "forward again");
  const c10::ArrayRef<c10::IValue> own = entry->second.toListRef();
  SavedTensors saved;
  for (size_t i = 0; i < kSavedCount; ++i) {
    saved.at(i) = std::move(variables[kFirstSaved + i]);
    if (!own[i].isNone()) saved.at(i) = own[i].toTensor();
  }
  if (!torch::autograd::get_current_graph_task_keep_graph()) context.saved_data.erase(entry);
  return saved;
}

struct Settings {
  const Arguments& arguments;
  const Options& options;
};

struct EncoderLayer : torch::autograd::Function<EncoderLayer> {
  // `edges` is the input, and then whichever parameters and masks are present.
  static Tensor forward(AutogradContext* context, at::TensorList edges, const Settings& call) {
    auto [output, saved] = layer::forward(edges[0], call.arguments, call.options, true);
    save(*context, call.arguments, std::move(saved));
    context->saved_data[kOptionsKey] = std::bit_cast<OptionWords>(call.options);
    return std::move(output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    refuse_double_backward();
    variable_list variables = context->get_saved_variables();
    const auto for_each_edge = [&](auto visit) {
      size_t edge = 1;
      for (size_t slot = 0; slot < kSeed; ++slot) {
        if (variables[slot].defined()) visit(slot, context->needs_input_grad(edge++));
      }
    };
    Wanted wanted{};
    wanted[kInput] = context->needs_input_grad(0);
    for_each_edge([&](size_t slot, bool needed) {
      if (needed) wanted.at(slot < kFirstMask ? slot : kMasks) = true;
    });

    const auto options =
        std::bit_cast<Options>(context->saved_data.at(kOptionsKey).to<OptionWords>());
    const Arguments arguments{group<kParameterCount>(variables, 0),
                              group<kMaskCount>(variables, kFirstMask), maybe(variables[kStarts]),
                              maybe(variables[kSeed])};
    Gradients gradients = layer::backward(grad_outputs[0], arguments, options,
                                          take_saved(*context, variables), wanted);

    variable_list results;
    results.reserve(kSeed + 2);
    results.push_back(std::move(gradients[kInput]));
    for_each_edge([&](size_t slot, bool needed) {
      if (slot < kFirstMask) return results.push_back(std::move(gradients.at(slot)));
      results.push_back(needed ? mask_gradient(gradients[kMasks], variables[slot]) : Tensor());
    });
    results.emplace_back();  // for `call`
    return results;
  }
};

}  // namespace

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
