// The layer's passes as operators for torch.compile, which draws the seed and records the
// gradient itself. `_operators/layer.py` has their schemas. They are in C++ so that a compiled
// graph does not go back into Python for them.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "kernels/feed_forward/feed_forward.h"
#include "ops/layer/layer.h"
#include "ops/names.h"
#include "ops/narrow_feed_forward.h"

namespace tileformer::layer {
namespace {

// Takes an operator's arguments from the stack. All of them open with the same ones.
class OperatorCall {
 public:
  OperatorCall(const c10::OperatorHandle& op, c10::Stack& stack)
      : values_(torch::jit::pop(stack, op.schema().arguments().size())), tokens(next().toTensor()) {
    for (MaybeTensor& tensor : arguments.parameters) tensor = next().toOptional<Tensor>();
    for (MaybeTensor& tensor : arguments.masks) tensor = next().toOptional<Tensor>();
    arguments.seed = next().toOptional<Tensor>();
    options = {.heads = next().toInt(),
               .batch_first = next().toBool(),
               .norm_first = next().toBool(),
               .causal = next().toBool(),
               .save_memory = next().toBool(),
               .activation = named<Activation>(next().toStringView()),
               .attention = named<AttentionKind>(next().toStringView()),
               .eps = next().to<decltype(Options::eps)>(),
               .dropout = next().to<decltype(Options::dropout)>(),
               .autocast_dtype = next().toOptional<ScalarType>()};
    gate_words = next().toInt();
  }

  const c10::IValue& next() { return values_.at(taken_++); }

  // A block that is narrow for most token counts need not be so for this one.
  bool lacks_planned_gates() const {
    if (gate_words == 0) return false;
    const ScalarType dtype = options.autocast_dtype.value_or(tokens.scalar_type());
    const int64_t hidden = arguments.parameters[kUpWeight].value_or(Tensor()).size(0);
    return narrow_gate_words(tokens.device(), dtype, row_count(tokens), tokens.size(2), hidden) ==
           0;
  }

 private:
  std::vector<c10::IValue> values_;
  size_t taken_ = 0;

 public:
  Tensor tokens;  // the input, or the output's gradient
  Arguments arguments;
  Options options;
  int64_t gate_words = 0;
};

void inference_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  const OperatorCall call(op, *stack);
  torch::jit::push(*stack, std::get<0>(forward(call.tokens, call.arguments, call.options, false)));
}

void forward_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  OperatorCall call(op, *stack);
  const std::vector<int64_t> slots = call.next().toIntVector();
  auto [output, saved] = forward(call.tokens, call.arguments, call.options, !slots.empty());
  if (call.lacks_planned_gates()) {
    saved[kActivationTrace] = output.new_zeros({call.gate_words, row_count(output)}, at::kInt);
  }
  c10::List<Tensor> kept;
  kept.reserve(slots.size());
  for (const int64_t slot : slots) {
    TORCH_CHECK(saved.at(slot).defined(), "tileformer: the layer was compiled to save a tensor ",
                "(number ", slot, ") that it does not have for an input of shape ", output.sizes());
    kept.push_back(saved.at(slot).contiguous());
  }
  torch::jit::push(*stack, std::move(output), std::move(kept));
}

// The caller holds the saved tensors too, so none is overwritten.
void backward_operator(const c10::OperatorHandle& op, c10::Stack* stack) {
  OperatorCall call(op, *stack);
  const c10::ArrayRef<c10::IValue> by_slot = call.next().toListRef();
  SavedTensors saved;
  for (size_t i = 0; i < kSavedCount; ++i) {
    if (by_slot.at(i).isTensor()) saved.at(i) = by_slot[i].toTensor();
  }
  if (call.lacks_planned_gates()) saved[kActivationTrace].reset();
  const auto wanted = call.next().to<Wanted>();
  const Gradients gradients =
      backward(call.tokens, call.arguments, call.options, std::move(saved), wanted);

  c10::List<Tensor> results;
  results.reserve(kDifferentiableCount);
  for (size_t i = 0; i < kMasks; ++i) {
    if (!wanted.at(i)) continue;
    // A GEMM writes its operands' dtype or float32, and a weight may have a third.
    const Tensor like =
        i == kInput ? call.tokens : call.arguments.parameters.at(i).value_or(Tensor());
    const Tensor& gradient = gradients.at(i);
    results.push_back(gradient.dtype() == like.dtype() ? gradient : gradient.to(like.dtype()));
  }
  if (wanted[kMasks]) results.push_back(gradients[kMasks].contiguous());
  torch::jit::push(*stack, std::move(results));
}

}  // namespace

int64_t narrow_gate_words(at::Device device, ScalarType dtype, int64_t tokens, int64_t width,
                          int64_t hidden) {
  const c10::cuda::CUDAGuard guard(device);
  if (!is_narrow(dtype, tokens, width, hidden)) return 0;
  return feed_forward::gate_words(static_cast<int>(hidden));
}

TORCH_LIBRARY_IMPL(tileformer, CUDA, library) {
  using torch::CppFunction;
  library.impl("encoder_layer_inference", CppFunction::makeFromBoxedFunction<inference_operator>());
  library.impl("encoder_layer_forward", CppFunction::makeFromBoxedFunction<forward_operator>());
  library.impl("encoder_layer_backward", CppFunction::makeFromBoxedFunction<backward_operator>());
}

// A backward through any of them alone raises: `encoder_layer` is the differentiable one.
TORCH_LIBRARY_IMPL(tileformer, Autograd, library) {
  library.impl("encoder_layer_inference", torch::autograd::autogradNotImplementedFallback());
  library.impl("encoder_layer_forward", torch::autograd::autogradNotImplementedFallback());
  library.impl("encoder_layer_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace tileformer::layer
