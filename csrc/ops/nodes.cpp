#include "ops/nodes.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "ops/gradients.h"

namespace tileformer {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class... Tensors>
bool needs_gradient(const Tensors&... tensors) {
  return at::GradMode::is_enabled() && (requires_grad(tensors) || ...);
}

template <class... Tensors>
void save(AutogradContext* context, const Tensors&... tensors) {
  context->save_for_backward({saveable(or_absent(tensors))...});
}

variable_list gradients_of(const OpReferences::Gradients& gradients) {
  variable_list list(gradients.size());
  std::ranges::transform(gradients, list.begin(), or_absent);
  return list;
}

variable_list gradients_of(std::tuple<Tensor, Tensor, Tensor> gradients) {
  return {std::move(std::get<0>(gradients)), std::move(std::get<1>(gradients)),
          std::move(std::get<2>(gradients))};
}

// For a node on an input, a weight and a bias: the dtype of each gradient that is wanted. An absent
// tensor has no edge.
class WantedDtypes {
 public:
  static void save(AutogradContext* context, const std::array<MaybeTensor, 3>& inputs) {
    int64_t dtypes = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const MaybeTensor& input = inputs.at(i);
      dtypes |= static_cast<int64_t>(input ? input->scalar_type() : ScalarType::Undefined)
                << kBits * i;
    }
    context->saved_data[kKey] = dtypes;
  }

  static std::array<MaybeDtype, 3> of(const AutogradContext* context) {
    const int64_t dtypes = context->saved_data.at(kKey).toInt();
    std::array<MaybeDtype, 3> wanted;
    for (size_t i = 0, edge = 0; i < wanted.size(); ++i) {
      const auto dtype = static_cast<ScalarType>(dtypes >> kBits * i);
      if (dtype != ScalarType::Undefined && context->needs_input_grad(edge++)) wanted.at(i) = dtype;
    }
    return wanted;
  }

 private:
  static constexpr const char* kKey = "dtypes";
  static constexpr size_t kBits = 8 * sizeof(ScalarType);
};

}  // namespace

struct LayerNorm : torch::autograd::Function<LayerNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                        const MaybeTensor& bias, double eps) {
    auto [output, statistics] = layer_norm_forward(input, weight, bias, eps, true);
    save(context, input, statistics, weight);
    WantedDtypes::save(context, {input, weight, bias});
    return std::move(output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [input, weight, bias] = WantedDtypes::of(context);
    const auto run = [&, input = input, weight = weight, bias = bias](const auto& backward) {
      return gradients_of(
          backward(grads[0], saved[0], saved[1], maybe(saved[2]), input.has_value(), weight, bias));
    };
    variable_list gradients = kernels_take(grads[0]) ? run(layer_norm_backward)
                                                     : run(immortal<OpReferences>().layer_norm);
    gradients.emplace_back();  // for eps
    return gradients;
  }
};

struct Linear : torch::autograd::Function<Linear> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& bias, MaybeDtype autocast_dtype) {
    auto [output, cast_input, cast_weight] = linear_forward(input, weight, bias, autocast_dtype);
    save(context, weight.requires_grad() ? cast_input : Tensor(),
         input.requires_grad() ? cast_weight : Tensor());
    WantedDtypes::save(context, {input, weight, bias});
    return std::move(output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto [input, weight, bias] = WantedDtypes::of(context);
    // What was saved may be casts, which autograd has not seen made.
    const auto joined = [&](size_t i) {
      return saved[i].defined() ? MaybeTensor(as_input(saved[i], i)) : MaybeTensor();
    };
    variable_list gradients =
        kernels_take(grads[0]) ? gradients_of(linear_backward(grads[0], maybe(saved[0]),
                                                              maybe(saved[1]), input, weight, bias))
                               : gradients_of(immortal<OpReferences>().linear(
                                     grads[0], joined(0), joined(1), input, weight, bias));
    gradients.emplace_back();  // for the dtype
    return gradients;
  }
};

struct Attention : torch::autograd::Function<Attention> {
  static constexpr const char* kOptionsKey = "options";
  static constexpr size_t kInputs = 3 + kMaskCount;

  static variable_list forward(AutogradContext* context, const Tensor& query, const Tensor& key,
                               const Tensor& value, const MaybeTensor& padding,
                               const MaybeTensor& general, const AttentionOptions& o) {
    const MaybeTensor seed = o.dropout != 0 ? MaybeTensor(draw_seed(query)) : MaybeTensor();
    const auto [out, softmax, dropped] =
        attention_forward(query, key, value, {padding, general}, seed, o, true);
    const bool is_tiled = o.kind != layer::AttentionKind::kMaterialised;
    save(context, query, key, value, padding, general, seed, is_tiled ? out : Tensor(), softmax,
         dropped);
    context->saved_data[kOptionsKey] =
        c10::List<double>({static_cast<double>(o.kind), o.scale, o.dropout,
                           static_cast<double>(o.causal), static_cast<double>(o.true_keeps)});
    context->set_materialize_grads(false);
    if (is_tiled) return {out};
    return {out, dropped.defined() ? dropped : softmax};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto numbers = context->saved_data.at(kOptionsKey).to<std::array<double, 5>>();
    const AttentionOptions options{static_cast<layer::AttentionKind>(numbers[0]), numbers[1],
                                   numbers[2], numbers[3] != 0, numbers[4] != 0};
    const Tensor &query = saved[0], &key = saved[1], &value = saved[2];
    const Tensor grad_out =
        grads[0].defined()
            ? grads[0]
            : query.new_zeros({query.size(0), query.size(1), query.size(2), value.size(3)});
    const MaybeTensor grad_weights = grads.size() > 1 ? maybe(grads[1]) : MaybeTensor();
    const MaybeMasks masks{maybe(saved[3]), maybe(saved[4])};
    std::vector<bool> wanted(kInputs);
    for (size_t i = 0, edge = 0; i < kInputs; ++i)
      wanted[i] = saved[i].defined() && context->needs_input_grad(edge++);

    variable_list gradients;
    if (kernels_take(grad_out) && (!grad_weights || kernels_take(*grad_weights))) {
      const auto results = attention_backward(
          grad_out, grad_weights, query, key, value, masks, maybe(saved[kInputs]), options,
          {maybe(saved[kInputs + 1]), maybe(saved[kInputs + 2]), maybe(saved[kInputs + 3])});
      gradients.assign(results.begin(), results.begin() + 3);
      for (size_t i = 3; i < kInputs; ++i)
        gradients.push_back(wanted[i] ? mask_gradient(results[3], saved[i]) : Tensor());
    } else {
      gradients = gradients_of(immortal<OpReferences>().attention(
          {grad_out, grad_weights}, {query, key, value, masks[0], masks[1]}, wanted,
          maybe(saved[kInputs]), options));
    }
    gradients.emplace_back();  // for the options
    return gradients;
  }
};

Tensor layer_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                  double eps) {
  if (needs_gradient(input, weight, bias)) return LayerNorm::apply(input, weight, bias, eps);
  return std::get<0>(layer_norm_forward(input, weight, bias, eps, false));
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              MaybeDtype autocast_dtype) {
  if (needs_gradient(input, weight, bias))
    return Linear::apply(input, weight, bias, autocast_dtype);
  return std::get<0>(linear_forward(input, weight, bias, autocast_dtype));
}

std::vector<Tensor> attention(const Tensor& query, const Tensor& key, const Tensor& value,
                              MaybeMasks masks, const AttentionOptions& options) {
  if (needs_gradient(query, key, value, masks[0], masks[1])) {
    masks = masks_to_save(std::move(masks));
    return Attention::apply(query, key, value, masks[0], masks[1], options);
  }
  const MaybeTensor seed = options.dropout != 0 ? MaybeTensor(draw_seed(query)) : MaybeTensor();
  const auto [out, probs, dropped] =
      attention_forward(query, key, value, masks, seed, options, false);
  if (options.kind != layer::AttentionKind::kMaterialised) return {out};
  return {out, dropped.defined() ? dropped : probs};
}

}  // namespace tileformer
