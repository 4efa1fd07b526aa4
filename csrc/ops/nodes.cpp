#include "ops/nodes.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <bit>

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

struct RowNorm : torch::autograd::Function<RowNorm> {
  static constexpr const char* kIsRmsKey = "is_rms";

  static Tensor forward(AutogradContext* context, const Tensor& input, const MaybeTensor& weight,
                        const MaybeTensor& bias, double eps, bool is_rms) {
    auto [output, statistics] = norm_forward(is_rms, input, weight, bias, eps, true);
    save(context, input, statistics, weight);
    context->saved_data[kIsRmsKey] = is_rms;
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
    const bool is_rms = context->saved_data.at(kIsRmsKey).toBool();
    const OpReferences& references = immortal<OpReferences>();
    variable_list gradients = kernels_take(grads[0])
                                  ? run(std::bind_front(norm_backward, is_rms))
                                  : run(is_rms ? references.rms_norm : references.layer_norm);
    gradients.resize(gradients.size() + 2);  // for eps and the kind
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

struct Softmax : torch::autograd::Function<Softmax> {
  static constexpr const char* kAxisKey = "axis";

  static Tensor forward(AutogradContext* context, const Tensor& input, int64_t axis) {
    Tensor output = softmax_forward(input, axis);
    save(context, output);
    context->saved_data[kAxisKey] = axis;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor output = context->get_saved_variables()[0];
    const int64_t axis = context->saved_data.at(kAxisKey).toInt();
    return {kernels_take(grads[0])
                ? softmax_backward(grads[0], output, axis)
                : at::_softmax_backward_data(grads[0], output, axis, output.scalar_type()),
            Tensor()};
  }
};

struct Attention : torch::autograd::Function<Attention> {
  // The context holds IValues, and compiled autograd takes only plain ones.
  static constexpr const char* kOptionsKey = "options";
  using OptionWords = std::array<int64_t, 10>;

  static c10::List<int64_t> words_of(const AttentionOptions& o) {
    const auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
    return c10::List<int64_t>({static_cast<int64_t>(o.kind), bits(o.scale), bits(o.dropout),
                               o.true_keeps ? 1 : 0, o.left, o.right, o.aligns_last ? 1 : 0,
                               bits(o.softcap), o.longest_query, o.longest_key});
  }

  static AttentionOptions options_of(const OptionWords& w) {
    const auto number = [](int64_t bits) { return std::bit_cast<double>(bits); };
    return {static_cast<layer::AttentionKind>(w[0]),
            number(w[1]),
            number(w[2]),
            w[3] != 0,
            w[4],
            w[5],
            w[6] != 0,
            number(w[7]),
            w[8],
            w[9]};
  }

  struct Call {
    const AttentionInputs& inputs;
    const AttentionOptions& options;
  };

  // The edges are the inputs that can have a gradient, and are there.
  static variable_list forward(AutogradContext* context, at::TensorList /*edges*/,
                               const Call& call) {
    const auto [out, softmax, dropped] = attention_forward(call.inputs, call.options, true);
    const bool is_tiled = call.options.is_tiled();
    std::apply(
        [&, results = AttentionResults{is_tiled ? out : std::nullopt, softmax, dropped}](
            const auto&... inputs) {
          save(context, inputs..., results[0], results[1], results[2]);
        },
        call.inputs);
    context->saved_data[kOptionsKey] = words_of(call.options);
    context->set_materialize_grads(false);
    if (is_tiled) return {or_absent(out)};
    return {or_absent(out), or_absent(dropped ? dropped : softmax)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const AttentionOptions options =
        options_of(context->saved_data.at(kOptionsKey).to<OptionWords>());
    AttentionInputs inputs;
    AttentionResults results;
    std::transform(saved.begin(), saved.begin() + kAttentionInputs, inputs.begin(), maybe);
    std::transform(saved.begin() + kAttentionInputs, saved.end(), results.begin(), maybe);
    const Tensor& query = saved[kQuery];
    const Tensor grad_out =
        grads[0].defined()
            ? grads[0]
            : query.new_zeros({query.size(0), query.size(1), query.size(2), saved[kValue].size(3)});
    const MaybeTensor grad_weights = grads.size() > 1 ? maybe(grads[1]) : MaybeTensor();
    ForEachGradient<bool> wanted{};
    for (size_t i = 0, edge = 0; i < wanted.size(); ++i)
      wanted.at(i) = saved[i].defined() && context->needs_input_grad(edge++);

    const ForEachGradient<MaybeTensor> all =
        kernels_take(grad_out) && (!grad_weights || kernels_take(*grad_weights))
            ? attention_backward(grad_out, grad_weights, inputs, results, options, wanted)
            : immortal<OpReferences>().attention({grad_out, grad_weights}, inputs, wanted, options);
    variable_list gradients;
    for (size_t i = 0; i < all.size(); ++i) {
      if (saved[i].defined()) gradients.push_back(or_absent(all.at(i)));
    }
    gradients.emplace_back();  // for the call
    return gradients;
  }
};

Tensor row_norm(bool is_rms, const Tensor& input, const MaybeTensor& weight,
                const MaybeTensor& bias, double eps) {
  if (needs_gradient(input, weight, bias)) return RowNorm::apply(input, weight, bias, eps, is_rms);
  return std::get<0>(norm_forward(is_rms, input, weight, bias, eps, false));
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              MaybeDtype autocast_dtype) {
  if (needs_gradient(input, weight, bias))
    return Linear::apply(input, weight, bias, autocast_dtype);
  return std::get<0>(linear_forward(input, weight, bias, autocast_dtype));
}

Tensor softmax(const Tensor& input, int64_t axis) {
  return needs_gradient(input) ? Softmax::apply(input, axis) : softmax_forward(input, axis);
}

std::vector<Tensor> attention(AttentionInputs inputs, const AttentionOptions& options) {
  if (options.dropout != 0) inputs[kAttentionSeed] = draw_seed(or_absent(inputs[kQuery]));
  if (at::GradMode::is_enabled() && std::ranges::any_of(inputs, requires_grad)) {
    std::ranges::move(masks_to_save({inputs[kPaddingMask], inputs[kGeneralMask]}),
                      &inputs[kPaddingMask]);
    c10::SmallVector<Tensor, kQueryStarts> edges;
    for (int i = 0; i < kQueryStarts; ++i) {
      if (const MaybeTensor& input = inputs.at(i)) edges.push_back(*input);
    }
    return Attention::apply(at::TensorList(edges), Attention::Call{inputs, options});
  }
  const auto [out, probs, dropped] = attention_forward(inputs, options, false);
  if (options.is_tiled()) return {or_absent(out)};
  return {or_absent(out), or_absent(dropped ? dropped : probs)};
}

}  // namespace tileformer
