#include "ops/layer/self_attention.h"

#include <ATen/ops/as_strided_native.h>

#include "ops/linear.h"
#include "ops/materialised_attention.h"
#include "ops/packing.h"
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

// Materialised attention takes whole rectangles, so packed sequences are padded for it. Their
// padding mask hides the added keys. Dropout's masks are then those of tiled attention.
Tensor split_heads(const Call& call, const Tensor& tokens, int64_t parts, const Tensor& bias = {}) {
  const Options& options = call.options();
  const bool packed = call.starts().defined();
  return to_heads(packed ? spread_sequences(tokens, call.starts(), options.longest) : tokens,
                  options.heads, parts, bias, options.batch_first);
}

Tensor merge_heads(const Call& call, const Tensor& by_head) {
  const Tensor tokens = to_tokens(by_head, call.options().batch_first);
  return call.starts().defined() ? join_sequences(tokens, call.starts(), call.tokens()) : tokens;
}

}  // namespace

Tensor project_qkv(const Call& call, const Tensor& input, const Weight& weight,
                   const Tensor& bias) {
  if (call.tiled()) return project(input, weight, bias);
  return split_heads(call, project(input, weight), 3, bias);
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
  return {merge_heads(call, context.unsqueeze(0)), probabilities.probs, probabilities.dropped};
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
  const Tensor grad_out = split_heads(call, grad_context, 1)[0];
  const Tensor grad_scores = materialised_backward(
      {qkv[0], qkv[1], qkv[2]}, {attended.softmax, attended.dropped_probs}, call.attention(),
      {grad_qkv[0], grad_qkv[1], grad_qkv[2], grad_out}, {});
  return {merge_heads(call, grad_qkv), grad_scores};
}

}  // namespace tileformer::layer
