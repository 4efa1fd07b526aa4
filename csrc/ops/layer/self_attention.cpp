#include "ops/layer/self_attention.h"

#include <ATen/ops/as_strided_native.h>

#include "ops/linear.h"
#include "ops/materialised_attention.h"
#include "ops/tiled_attention.h"
#include "ops/transform.h"

namespace tileformer::layer {
namespace {

// Views of QKV and of the context, which are both by token.
HeadTensors heads_in_place(const Options& options, const Tensor& qkv, const Tensor& context) {
  const int batch_axis = options.batch_first ? 0 : 1;
  const int length_axis = 1 - batch_axis;
  const int64_t width = context.size(2);
  const int64_t head_size = width / options.heads;
  const auto part = [&](const Tensor& tokens, int64_t index) {
    // Called directly, since the dispatcher would cost several times as much as the view.
    return at::native::as_strided_tensorimpl(
        tokens, {tokens.size(batch_axis), options.heads, tokens.size(length_axis), head_size},
        {tokens.stride(batch_axis), head_size, tokens.stride(length_axis), 1},
        tokens.storage_offset() + index * width);
  };
  return {part(qkv, 0), part(qkv, 1), part(qkv, 2), part(context, 0)};
}

}  // namespace

Tensor project_qkv(const Call& call, const Tensor& input, const Weight& weight,
                   const Tensor& bias) {
  if (call.tiled()) return project(input, weight, bias);
  const Options& options = call.options();
  return to_heads(project(input, weight), options.heads, 3, bias, options.batch_first);
}

Attended attend(const Call& call, const Tensor& qkv, bool save) {
  if (call.tiled()) {
    Attended result{allocate_rows(qkv, qkv.size(2) / 3, qkv.scalar_type())};
    result.softmax =
        tiled_forward(heads_in_place(call.options(), qkv, result.context), call.attention(), save);
    return result;
  }
  const Tensor context = allocate(qkv.sizes().slice(1), qkv.scalar_type());
  const Probabilities probabilities =
      materialised_forward({qkv[0], qkv[1], qkv[2], context}, call.attention(), save);
  return {to_tokens(context.unsqueeze(0), call.options().batch_first), probabilities.probs,
          probabilities.dropped};
}

AttentionGradients differentiate_attention(const Call& call, const Tensor& qkv,
                                           const Attended& attended, const Tensor& grad_context) {
  const Options& options = call.options();
  const Tensor grad_qkv = allocate(qkv.sizes(), qkv.scalar_type());
  if (call.tiled()) {
    tiled_backward(heads_in_place(options, qkv, attended.context), dense(attended.softmax),
                   call.attention(), heads_in_place(options, grad_qkv, grad_context));
    return {grad_qkv};
  }
  const Tensor grad_out = to_heads(grad_context, options.heads, 1, {}, options.batch_first)[0];
  const Tensor grad_scores = materialised_backward(
      {qkv[0], qkv[1], qkv[2]}, {attended.softmax, attended.dropped_probs}, call.attention(),
      {grad_qkv[0], grad_qkv[1], grad_qkv[2], grad_out}, {});
  return {to_tokens(grad_qkv, options.batch_first), grad_scores};
}

}  // namespace tileformer::layer
