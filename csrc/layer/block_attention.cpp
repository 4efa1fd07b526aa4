#include "layer/block_attention.h"

#include <cmath>

#include "kernels/packing/packing.h"
#include "kernels/transform/transform.h"

namespace tileformer::layer {

BlockAttention::BlockAttention(Planner& planner, const Problem& problem, int block,
                               const BlockOperands& operands)
    : planner_(planner),
      problem_(problem),
      operands_(operands),
      outputs_(outputs_of(problem.description->blocks[block])),
      keys_side_(outputs_.back().side),
      width_(problem.inner_widths.at(block)),
      dtype_(problem.branch_dtype()) {
  const Attention& attention = *problem.description->blocks[block].attention();
  const int64_t head_size = width_ / attention.heads;
  const Tokens& keys = problem.sides.at(keys_side_);
  scores_ = {.kind = problem.attention,
             .batch = problem.batch,
             .heads = attention.heads,
             .queries = problem.sides[kOwn].length,
             .keys = keys.length,
             .scale = attention.scale.value_or(1 / std::sqrt(static_cast<double>(head_size))),
             .band = Band::causal_if(keys.causal),
             .dropout = operands.inner.dropout};
  // The plan never looks into these, so it need not know their sizes.
  const auto given = [&](const char* name, int tag) {
    return planner.given(name, tag, 0, 0, DType::kFloat32);
  };
  for (int m = 0; m < kMaskCount; ++m) {
    if (const auto& layout = keys.masks.at(m))
      scores_.masks.at(m) = {given("mask", mask_tag(keys_side_, m)), *layout};
  }
  if (!problem.packed) return;
  scores_.query_starts = scores_.key_starts = given("starts", tag_for(kStarts, kOwn));
  if (keys_side_ != kOwn) scores_.key_starts = given("starts", tag_for(kStarts, keys_side_));
}

void BlockAttention::project(int index, const Buffer& input, const Buffer& saved,
                             const Buffer& returned, bool is_repeat) {
  const bool tiled = problem_.is_tiled();
  const Outputs& outputs = outputs_.at(index);
  const Buffer by_token = tiled && saved ? saved
                          : returned     ? returned
                                         : temporary("qkv", input.rows, outputs.count);
  apply_linear(planner_, operands_.first.at(index), input, by_token, is_repeat);
  projected_.at(index) = tiled ? by_token : split_heads(by_token, saved, outputs.side);
  if (returned && returned.id != by_token.id) cast_now(planner_, by_token, dtype_, returned);
}

Attended BlockAttention::attend(Attended saved, bool for_backward) {
  const Projected& inputs = normalised(for_backward);
  if (problem_.is_tiled()) {
    if (!saved.context) saved.context = temporary("context", problem_.tokens(), 1);
    if (!saved.softmax && for_backward) {
      saved.softmax = planner_.temporary("softmax statistics", problem_.tokens() * scores_.heads,
                                         softmax_statistics_width(), DType::kFloat32);
    }
    attend_tiled(planner_, scores_, heads(inputs, saved.context), saved.softmax);
    return saved;
  }
  if (!saved.softmax && (for_backward || !scores_.dropout))
    saved.softmax = room_for_scores("probabilities");
  if (!saved.dropped_probs && scores_.dropout)
    saved.dropped_probs = room_for_scores("dropped probabilities");
  const Buffer by_head = temporary("context by head", inputs[0].rows, 1);
  attend_materialised(planner_, scores_, heads(inputs, by_head),
                      {saved.softmax, saved.dropped_probs});
  saved.context = merge_heads(by_head, saved.context, kOwn);
  return saved;
}

Projected BlockAttention::differentiate(const Attended& attended, const Buffer& grad_context,
                                        const Wanted& wanted, VectorSums& sums) {
  const Projected& inputs = normalised(true);
  Projected gradients;
  for (size_t i = 0; i < outputs_.size(); ++i)
    gradients.at(i) = planner_.temporary_like("qkv gradient", inputs.at(i));
  if (problem_.is_tiled()) {
    BiasGradients biases;
    for (int m = 0; m < kMaskCount; ++m) {
      if (!wanted.gradients[mask_tag(keys_side_, m)]) continue;
      const MaskLayout& mask = scores_.masks.at(m).layout;
      biases.masks.at(m) = planner_.result("mask gradient", mask_tag(keys_side_, m),
                                           mask.sizes[0] * mask.sizes[1] * mask.sizes[2],
                                           mask.sizes[3], mask.gradient_dtype());
    }
    differentiate_tiled(planner_, scores_, heads(inputs, attended.context), attended.softmax,
                        heads(gradients, grad_context), biases);
    differentiate_head_norms(gradients, sums);
    return gradients;
  }
  const Buffer grad_scores =
      wanted.any_mask(keys_side_)
          ? planner_.result("score gradient", tag_for(kScoreGradient, keys_side_), scores_.rows(),
                            score_pitch(scores_.keys), dtype_)
          : room_for_scores("score gradient");
  differentiate_materialised(
      planner_, scores_, heads(inputs, {}), {attended.softmax, attended.dropped_probs},
      heads(gradients, split_heads(grad_context, {}, kOwn)), {}, grad_scores);
  differentiate_head_norms(gradients, sums);
  for (size_t i = 0; i < outputs_.size(); ++i)
    gradients.at(i) = merge_heads(gradients.at(i), {}, outputs_[i].side);
  return gradients;
}

// The norms on queries and keys are not saved, but run again.
const Projected& BlockAttention::normalised(bool for_backward) {
  if (normalised_[0]) return normalised_;
  normalised_ = projected_;
  for (size_t i = 0; i < operands_.head_norms.size(); ++i) {
    const Buffer rows = row_for_each_head(projected_.at(i));
    normalised_.at(i) = planner_.temporary_like("normalised heads", projected_.at(i));
    if (for_backward) {
      head_statistics_.at(i) = planner_.temporary("norm statistics", rows.rows,
                                                  norm_statistics_width(), DType::kFloat32);
    }
    normalise(planner_, {.weights = operands_.head_norms[i].weights,
                         .stream = rows,
                         .y_as_stream = row_for_each_head(normalised_.at(i)),
                         .statistics = head_statistics_.at(i)});
  }
  return normalised_;
}

void BlockAttention::differentiate_head_norms(Projected& gradients, VectorSums& sums) {
  for (size_t i = 0; i < operands_.head_norms.size(); ++i) {
    const NormOperands& norm = operands_.head_norms[i];
    const Buffer grad_y = row_for_each_head(gradients.at(i));
    gradients.at(i) = planner_.temporary_like("qkv gradient", gradients.at(i));
    differentiate_norm(planner_,
                       {.weights = norm.weights,
                        .z = row_for_each_head(projected_.at(i)),
                        .statistics = head_statistics_.at(i),
                        .grad_y = grad_y,
                        .grad_z = row_for_each_head(gradients.at(i)),
                        .grad_weight = norm.grad_weight,
                        .grad_bias = norm.grad_bias},
                       sums);
  }
}

// A head's features are neighbours, by token and by head alike.
Buffer BlockAttention::row_for_each_head(Buffer buffer) const {
  buffer.rows *= scores_.heads;
  buffer.columns /= scores_.heads;
  return buffer;
}

Buffer BlockAttention::temporary(const char* name, int64_t rows, int64_t parts) {
  return planner_.temporary(name, rows, parts * width_, dtype_);
}

Buffer BlockAttention::room_for_scores(const char* name) {
  return planner_.temporary(name, scores_.rows(), score_pitch(scores_.keys), dtype_);
}

AttentionTensors BlockAttention::heads(const Projected& projected, const Buffer& context) const {
  std::vector<Heads> all;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    for (int part = 0; part < outputs_[i].count; ++part)
      all.push_back(heads(projected.at(i), part, outputs_[i].side));
  }
  return {all[0], all[1], all[2], heads(context, 0, kOwn)};
}

Heads BlockAttention::heads(const Buffer& buffer, int part, Side side) const {
  const Tokens& tokens = problem_.sides.at(side);
  const int64_t size = width_ / scores_.heads;
  if (!problem_.is_tiled()) {
    return Heads::contiguous(buffer.from_element(part * buffer.rows * width_),
                             {problem_.batch, scores_.heads, tokens.length, size});
  }
  // Packed tokens are a batch of one.
  const int64_t batch = problem_.packed ? 1 : problem_.batch,
                length = problem_.packed ? tokens.count : tokens.length;
  const bool by_batch = problem_.packed || problem_.description->batch_first;
  return {
      buffer.from_element(part * width_),
      {batch, scores_.heads, length, size},
      {buffer.columns * (by_batch ? length : 1), size, buffer.columns * (by_batch ? 1 : batch)}};
}

Buffer BlockAttention::split_heads(const Buffer& by_token, Buffer by_head, Side side) {
  const int64_t positions = problem_.batch * problem_.sides.at(side).length;
  const auto room = [&](const char* name) {
    return planner_.temporary(name, positions, by_token.columns, dtype_);
  };
  const Buffer padded = problem_.packed ? room("padded sequences") : by_token;
  if (problem_.packed) move_sequences(by_token, padded, side, false);
  if (!by_head) by_head = room("heads");
  transform(padded, by_head, side, true);
  return by_head;
}

Buffer BlockAttention::merge_heads(const Buffer& by_head, Buffer by_token, Side side) {
  if (!by_token)
    by_token = planner_.temporary("tokens", problem_.sides.at(side).count, by_head.columns, dtype_);
  const Buffer padded =
      problem_.packed ? planner_.temporary_like("padded sequences", by_head) : by_token;
  transform(by_head, padded, side, false);
  if (problem_.packed) move_sequences(by_token, padded, side, true);
  return by_token;
}

void BlockAttention::transform(const Buffer& source, const Buffer& target, Side side,
                               bool to_heads) {
  const int64_t row = source.columns, batch = problem_.batch,
                length = problem_.sides.at(side).length;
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
              TransformParams{layout, dtype, at.read(source, dtype), at.write(target, dtype)});
  });
}

void BlockAttention::move_sequences(const Buffer& packed, const Buffer& padded, Side side,
                                    bool packs) {
  const Buffer starts = side == kOwn ? scores_.query_starts : scores_.key_starts;
  planner_.add("move sequences", [=, batch = problem_.batch, dtype = dtype_,
                                  length = problem_.sides.at(side).length](Launcher& at) {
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
