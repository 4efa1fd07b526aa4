#include "layer/self_attention.h"

#include <cmath>

#include "kernels/packing/packing.h"
#include "kernels/transform/transform.h"

namespace tileformer::layer {

SelfAttention::SelfAttention(Planner& planner, const Problem& problem, int block,
                             const Drop& dropout)
    : planner_(planner),
      problem_(problem),
      width_(problem.inner_widths.at(block)),
      dtype_(problem.branch_dtype()) {
  const int64_t heads = std::get<Attention>(problem.description->blocks[block].inner).heads;
  const int64_t head_size = width_ / heads;
  scores_ = {.kind = problem.attention,
             .batch = problem.batch,
             .heads = heads,
             .queries = problem.length,
             .keys = problem.length,
             .scale = 1 / std::sqrt(static_cast<double>(head_size)),
             .band = Band::causal_if(problem.causal),
             .dropout = dropout};
  // The plan never looks into these, so it need not know their sizes.
  for (int m = 0; m < kMaskCount; ++m) {
    if (const auto& layout = problem.masks.at(m)) {
      scores_.masks.at(m) = {planner.given("mask", kFirstMask + m, 0, 0, DType::kFloat32), *layout};
    }
  }
  if (problem.packed)
    scores_.query_starts = scores_.key_starts =
        planner.given("starts", kStarts, 0, 0, DType::kFloat32);
}

Buffer SelfAttention::project_qkv(const Buffer& input, const Weight& weight, const Buffer& bias,
                                  const Buffer& saved) {
  const bool tiled = problem_.is_tiled();
  const Buffer by_token = tiled && saved ? saved : temporary("qkv", problem_.tokens, 3);
  project(planner_, input, weight, tiled ? bias : Buffer(), by_token);
  return tiled ? by_token : split_heads(by_token, bias, saved);
}

Attended SelfAttention::attend(const Buffer& qkv, Attended saved, bool for_backward) {
  if (problem_.is_tiled()) {
    if (!saved.context) saved.context = temporary("context", problem_.tokens, 1);
    if (!saved.softmax && for_backward) {
      saved.softmax = planner_.temporary("softmax statistics", problem_.tokens * scores_.heads,
                                         softmax_statistics_width(), DType::kFloat32);
    }
    attend_tiled(planner_, scores_, heads(qkv, saved.context), saved.softmax);
    return saved;
  }
  if (!saved.softmax && (for_backward || !scores_.dropout))
    saved.softmax = room_for_scores("probabilities");
  if (!saved.dropped_probs && scores_.dropout)
    saved.dropped_probs = room_for_scores("dropped probabilities");
  const Buffer by_head = temporary("context by head", qkv.rows, 1);
  attend_materialised(planner_, scores_, heads(qkv, by_head), {saved.softmax, saved.dropped_probs});
  saved.context = merge_heads(by_head, saved.context);
  return saved;
}

Buffer SelfAttention::differentiate(const Buffer& qkv, const Attended& attended,
                                    const Buffer& grad_context, const Wanted& wanted) {
  const Buffer grad_qkv = planner_.temporary_like("qkv gradient", qkv);
  if (problem_.is_tiled()) {
    BiasGradients biases;
    for (int m = 0; m < kMaskCount; ++m) {
      if (!wanted.gradients[kFirstMask + m]) continue;
      const MaskLayout& mask = scores_.masks.at(m).layout;
      biases.masks.at(m) = planner_.result("mask gradient", kFirstMask + m,
                                           mask.sizes[0] * mask.sizes[1] * mask.sizes[2],
                                           mask.sizes[3], mask.gradient_dtype());
    }
    differentiate_tiled(planner_, scores_, heads(qkv, attended.context), attended.softmax,
                        heads(grad_qkv, grad_context), biases);
    return grad_qkv;
  }
  const Buffer grad_scores = wanted.any_mask()
                                 ? planner_.result("score gradient", kScoreGradient, scores_.rows(),
                                                   score_pitch(scores_.keys), dtype_)
                                 : room_for_scores("score gradient");
  differentiate_materialised(planner_, scores_, heads(qkv, {}),
                             {attended.softmax, attended.dropped_probs},
                             heads(grad_qkv, split_heads(grad_context, {}, {})), {}, grad_scores);
  return merge_heads(grad_qkv, {});
}

Buffer SelfAttention::temporary(const char* name, int64_t rows, int64_t parts) {
  return planner_.temporary(name, rows, parts * width_, dtype_);
}

Buffer SelfAttention::room_for_scores(const char* name) {
  return planner_.temporary(name, scores_.rows(), score_pitch(scores_.keys), dtype_);
}

AttentionTensors SelfAttention::heads(const Buffer& qkv, const Buffer& context) const {
  const int64_t size = width_ / scores_.heads;
  const auto part = [&](const Buffer& buffer, int64_t index) -> Heads {
    if (!problem_.is_tiled()) {
      return Heads::contiguous(buffer.from_element(index * qkv.rows * width_),
                               {problem_.batch, scores_.heads, problem_.length, size});
    }
    // Packed tokens are a batch of one.
    const int64_t batch = problem_.packed ? 1 : problem_.batch,
                  length = problem_.packed ? problem_.tokens : problem_.length;
    const bool by_batch = problem_.packed || problem_.description->batch_first;
    return {
        buffer.from_element(index * width_),
        {batch, scores_.heads, length, size},
        {buffer.columns * (by_batch ? length : 1), size, buffer.columns * (by_batch ? 1 : batch)}};
  };
  return {part(qkv, 0), part(qkv, 1), part(qkv, 2), part(context, 0)};
}

Buffer SelfAttention::split_heads(const Buffer& by_token, const Buffer& bias, Buffer by_head) {
  const int64_t positions = problem_.batch * problem_.length;
  const auto room = [&](const char* name) {
    return planner_.temporary(name, positions, by_token.columns, dtype_);
  };
  const Buffer padded = problem_.packed ? room("padded sequences") : by_token;
  if (problem_.packed) move_sequences(by_token, padded, false);
  if (!by_head) by_head = room("heads");
  transform(padded, by_head, bias, true);
  return by_head;
}

Buffer SelfAttention::merge_heads(const Buffer& by_head, Buffer by_token) {
  if (!by_token) by_token = planner_.temporary("tokens", problem_.tokens, by_head.columns, dtype_);
  const Buffer padded =
      problem_.packed ? planner_.temporary_like("padded sequences", by_head) : by_token;
  transform(by_head, padded, {}, false);
  if (problem_.packed) move_sequences(by_token, padded, true);
  return by_token;
}

void SelfAttention::transform(const Buffer& source, const Buffer& target, const Buffer& bias,
                              bool to_heads) {
  const int64_t row = source.columns, batch = problem_.batch, length = problem_.length;
  const bool by_batch = problem_.packed || problem_.description->batch_first;
  const HeadLayout layout{batch,
                          length,
                          width_ == 0 ? 0 : row / width_,
                          scores_.heads,
                          width_ / scores_.heads,
                          row * (by_batch ? length : 1),
                          row * (by_batch ? 1 : batch)};
  planner_.add("head transform", [=, dtype = dtype_](Launcher& at) {
    at.launch(to_heads ? launch_transform_0213 : launch_transform4d_0213,
              TransformParams{layout, dtype, at.read(source, dtype), at.write(target, dtype),
                              at.read(bias, dtype)});
  });
}

void SelfAttention::move_sequences(const Buffer& packed, const Buffer& padded, bool packs) {
  planner_.add("move sequences", [=, batch = problem_.batch, length = problem_.length,
                                  starts = scores_.query_starts, dtype = dtype_](Launcher& at) {
    at.launch(packs ? launch_pack : launch_unpack,
              MoveParams{.batch = batch,
                         .length = length,
                         .token_bytes = packed.columns * size_of(dtype),
                         .first_rows = at.read<int32_t>(starts),
                         .padded = packs ? at.read(padded, dtype) : at.write(padded, dtype),
                         .packed = packs ? at.write(packed, dtype) : at.read(packed, dtype)});
  });
}

}  // namespace tileformer::layer
