#include "layer/block_attention.h"

#include <cmath>

#include "kernels/packing/packing.h"
#include "kernels/transform/transform.h"

namespace tileformer::layer {

Scores scores_of(Planner& planner, const Problem& problem, int block) {
  const Attention& attention = *problem.description->blocks[block].attention();
  const Side side = side_of(problem.description->blocks[block]);
  const Tokens& keys = problem.sides.at(side);
  const int64_t head_size = problem.inner_widths.at(block) / attention.heads;
  Scores scores{.kind = problem.attention,
                .batch = problem.batch,
                .heads = attention.heads,
                .queries = problem.sides[kOwn].length,
                .keys = keys.length,
                .scale = attention.scale.value_or(1 / std::sqrt(static_cast<double>(head_size))),
                .band = {attention.window.left, keys.causal ? 0 : attention.window.right},
                .softcap = attention.softcap};
  for (int m = 0; m < kMaskCount; ++m) {
    if (const auto& layout = keys.masks.at(m))
      scores.masks.at(m) = {planner.opaque("mask", mask_tag(side, m)), *layout};
  }
  if (!problem.packed) return scores;
  scores.query_starts = scores.key_starts = planner.opaque("starts", tag_for(kStarts, kOwn));
  if (side != kOwn) scores.key_starts = planner.opaque("starts", tag_for(kStarts, side));
  return scores;
}

HeadSteps head_steps_of(Planner& planner, const Problem& problem, int block, const Outputs& outputs,
                        const std::vector<NormOperands>& norms) {
  const Attention& attention = *problem.description->blocks[block].attention();
  HeadSteps steps{.head_size = problem.inner_widths.at(block) / attention.heads};
  if (attention.rotates) {
    const auto& [rows, size, dtype] = problem.rotation;
    steps.cosines = planner.given("cosines", kCosines, rows, size, dtype);
    steps.sines = planner.given("sines", kSines, rows, size, dtype);
  }
  for (int share = outputs.first; share < outputs.first + outputs.count; ++share) {
    HeadSteps::Run& run = steps.runs.emplace_back();
    run.heads = share == 0 ? attention.heads : attention.key_heads;
    run.rotates = attention.rotates && share < 2;
    if (share < std::ssize(norms)) run.norm = norms[share];
  }
  return steps;
}

BlockAttention::BlockAttention(Planner& planner, const Problem& problem, int block,
                               const BlockOperands& operands, const SavedBlock& saved)
    : planner_(planner),
      problem_(problem),
      block_(block),
      attention_(*problem.description->blocks[block].attention()),
      operands_(operands),
      saved_(saved),
      shares_(problem.shares_of(block)),
      outputs_(outputs_of(problem.description->blocks[block])),
      keys_side_(outputs_.back().side),
      width_(problem.inner_widths.at(block)),
      dtype_(problem.branch_dtype()),
      scores_(scores_of(planner, problem, block)) {
  require(
      problem.is_tiled() || (attention_.key_heads == attention_.heads && attention_.softcap == 0),
      "only tiled attention has fewer key heads, or a cap");
  scores_.dropout = operands.inner.dropout;
}

void BlockAttention::project(int index, const Operand& input, const Buffer& returned,
                             bool is_repeat) {
  const Outputs& outputs = outputs_.at(index);
  const Buffer &saved = saved_.projected.at(index),
               &before_norms = saved_.before_head_norms.at(index);
  const Buffer by_token =
      problem_.is_tiled() && saved ? saved
      : returned                   ? returned
                 : temporary("qkv", input.rows(), shares_.width(outputs.first, outputs.count));
  const Buffer product = before_norms ? before_norms : by_token;
  project_heads(planner_, operands_.first.at(index), input, head_steps(index), product, by_token,
                is_repeat);
  take(index, by_token, saved);
  if (returned && returned.id != by_token.id) cast_now(planner_, by_token, dtype_, returned);
}

bool BlockAttention::restore(int index) {
  projected_.at(index) = saved_.projected.at(index);
  const Buffer& product = saved_.before_head_norms.at(index);
  if (product && !projected_.at(index)) {
    const Buffer by_token = planner_.temporary_like("qkv", product);
    prepare_heads(planner_, head_steps(index), product, by_token);
    take(index, by_token, {});
  }
  return static_cast<bool>(projected_.at(index));
}

void BlockAttention::take(int index, const Buffer& by_token, const Buffer& by_head) {
  projected_.at(index) =
      problem_.is_tiled() ? by_token : split_heads(by_token, by_head, outputs_.at(index).side);
}

HeadSteps BlockAttention::head_steps(int index) const {
  return head_steps_of(planner_, problem_, block_, outputs_.at(index), operands_.head_norms);
}

Attended BlockAttention::attend(Attended saved, bool for_backward) {
  const Projected& inputs = projected_;
  if (problem_.is_tiled()) {
    if (!saved.context) saved.context = temporary("context", problem_.tokens(), width_);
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
  const Buffer by_head = temporary("context by head", inputs[0].rows, width_);
  attend_materialised(planner_, scores_, heads(inputs, by_head),
                      {saved.softmax, saved.dropped_probs});
  saved.context = merge_heads(by_head, saved.context, kOwn);
  return saved;
}

Projected BlockAttention::differentiate(const Attended& attended, const Buffer& grad_context,
                                        const Wanted& wanted) {
  const Projected& inputs = projected_;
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
  for (size_t i = 0; i < outputs_.size(); ++i)
    gradients.at(i) = merge_heads(gradients.at(i), {}, outputs_[i].side);
  return gradients;
}

void BlockAttention::differentiate_heads(const Projected& gradients, VectorSums& sums) {
  for (int i = 0; i < std::ssize(outputs_); ++i) {
    layer::differentiate_heads(planner_, head_steps(i), saved_.before_head_norms.at(i),
                               gradients.at(i), sums);
  }
}

Buffer BlockAttention::temporary(const char* name, int64_t rows, int64_t columns) {
  return planner_.temporary(name, rows, columns, dtype_);
}

Buffer BlockAttention::room_for_scores(const char* name) {
  return planner_.temporary(name, scores_.rows(), score_pitch(scores_.keys), dtype_);
}

AttentionTensors BlockAttention::heads(const Projected& projected, const Buffer& context) const {
  std::vector<Heads> all;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto& [first, count, side] = outputs_[i];
    for (int share = first; share < first + count; ++share) {
      all.push_back(heads(projected.at(i), shares_.start(share) - shares_.start(first),
                          share == 0 ? attention_.heads : attention_.key_heads, side));
    }
  }
  return {all[0], all[1], all[2], heads(context, 0, attention_.heads, kOwn)};
}

Heads BlockAttention::heads(const Buffer& buffer, int64_t column, int64_t count, Side side) const {
  const Tokens& tokens = problem_.sides.at(side);
  const int64_t size = width_ / scores_.heads;
  if (!problem_.is_tiled()) {
    return Heads::contiguous(buffer.from_element(column * buffer.rows),
                             {problem_.batch, count, tokens.length, size});
  }
  // Packed tokens are a batch of one.
  const int64_t batch = problem_.packed ? 1 : problem_.batch,
                length = problem_.packed ? tokens.count : tokens.length;
  const bool by_batch = problem_.packed || problem_.description->batch_first;
  return {
      buffer.from_element(column),
      {batch, count, length, size},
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
