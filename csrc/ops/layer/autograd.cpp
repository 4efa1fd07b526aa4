// The layer's autograd function. One written in Python would wrap and unwrap some sixty tensors a
// step, and take the GIL in the backward.
#include <torch/csrc/autograd/custom_function.h>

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

// Where each group starts among the saved variables. Those before the seed can take a gradient.
constexpr size_t kFirstMask = kParameterCount;
constexpr size_t kSeed = kFirstMask + kMaskCount;
constexpr size_t kFirstSaved = kSeed + 1;

struct Arguments {
  const MaybeParameters& parameters;
  const MaybeMasks& masks;
  const MaybeTensor& seed;
  const Options& options;
};

MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : MaybeTensor();
}

template <size_t kCount>
std::array<MaybeTensor, kCount> group(const variable_list& variables, size_t first) {
  std::array<MaybeTensor, kCount> tensors;
  for (size_t i = 0; i < kCount; ++i) tensors.at(i) = maybe(variables[first + i]);
  return tensors;
}

struct EncoderLayer : torch::autograd::Function<EncoderLayer> {
  // `edges` is the input, and then whichever parameters and masks are present.
  static Tensor forward(AutogradContext* context, at::TensorList edges, const Arguments& call) {
    auto [output, saved] =
        layer::forward(edges[0], call.parameters, call.masks, call.seed, call.options, true);
    variable_list variables;
    variables.reserve(kFirstSaved + kSavedCount);
    for (const auto& tensor : call.parameters) variables.push_back(tensor.value_or(Tensor()));
    for (const auto& tensor : call.masks) variables.push_back(tensor.value_or(Tensor()));
    variables.push_back(call.seed.value_or(Tensor()));
    std::move(saved.begin(), saved.end(), std::back_inserter(variables));
    context->save_for_backward(std::move(variables));
    context->saved_data[kOptionsKey] = std::bit_cast<OptionWords>(call.options);
    return std::move(output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    refuse_double_backward();
    const variable_list variables = context->get_saved_variables();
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
    Gradients gradients =
        layer::backward(grad_outputs[0], group<kParameterCount>(variables, 0),
                        group<kMaskCount>(variables, kFirstMask), maybe(variables[kSeed]), options,
                        group<kSavedCount>(variables, kFirstSaved), wanted);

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

Tensor apply(const Tensor& input, const MaybeParameters& parameters, const MaybeMasks& masks,
             const Options& options, bool differentiable) {
  const bool drops = options.dropout != decltype(options.dropout){};
  const MaybeTensor seed = drops ? MaybeTensor(draw_seed(input)) : MaybeTensor();
  if (!differentiable) return std::get<0>(forward(input, parameters, masks, seed, options, false));

  c10::SmallVector<Tensor, 1 + kSeed> edges{input};
  const auto add_present = [&](const auto& tensors) {
    for (const MaybeTensor& tensor : tensors) {
      if (tensor) edges.push_back(*tensor);
    }
  };
  add_present(parameters);
  add_present(masks);
  return EncoderLayer::apply(at::TensorList(edges), Arguments{parameters, masks, seed, options});
}

}  // namespace tileformer::layer
