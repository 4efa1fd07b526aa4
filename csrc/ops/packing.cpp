#include "ops/packing.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

#include "kernels/packing/packing.h"
#include "ops/attention_setting.h"

namespace tileformer {
namespace {

constexpr int64_t kMostTokens = std::numeric_limits<int32_t>::max() / 2;

ScoreMask describe(const Tensor& padding) {
  return describe_mask(padding, {padding.size(0), 1, 1, padding.size(3)}, false);
}

// Attention hands out work in this order, and ends most evenly on short sequences. Many sequences
// even out by themselves.
void put_longest_first(std::span<int32_t> order, std::span<const SequenceCensus> census) {
  constexpr size_t kMostSorted = 512;
  std::iota(order.begin(), order.end(), 0);
  if (order.size() > kMostSorted) return;
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return census[a].length > census[b].length; });
}

MoveParams describe_move(const Tensor& padded, const Tensor& packed, const Tensor& first_rows,
                         bool batch_first) {
  const DType dtype = dtype_of(packed);
  return {.batch = padded.size(batch_first ? 0 : 1),
          .length = padded.size(batch_first ? 1 : 0),
          .batch_first = batch_first,
          .token_bytes = packed.size(2) * size_of(dtype),
          .first_rows = pointer_to<int32_t>(first_rows),
          .padded = address(padded, dtype),
          .packed = address(packed, dtype)};
}

MoveParams describe_move(const Tensor& padded, const Tensor& packed, const PackingPlan& plan,
                         bool batch_first) {
  check_device(plan.ranks, "the padding mask");
  const int64_t batch = plan.ranks.size(0);
  const int64_t length = plan.ranks.size(1);
  const int64_t width = packed.size(2);
  check_shape(padded, "the padded tokens",
              {batch_first ? batch : length, batch_first ? length : batch, width});
  check_shape(packed, "the packed tokens", {1, plan.tokens, width});
  MoveParams params = describe_move(padded, packed, plan.first_rows, batch_first);
  params.ranks = pointer_to<int32_t>(plan.ranks);
  params.stale = pointer_to<int32_t>(plan.stale);
  params.biased = plan.biased;
  return params;
}

}  // namespace

PackingPlan plan_packing(const Tensor& padding) {
  const OpScope scope(padding);
  const int64_t batch = padding.size(0);
  const int64_t length = padding.size(3);
  TORCH_CHECK(padding.numel() <= kMostTokens, "tileformer: skip_padding got ", padding.numel(),
              " positions, but takes at most ", kMostTokens);
  PackingPlan plan{.ranks = allocate({batch, length}, at::kInt), .shortest = length};
  const Tensor counted = allocate({batch, sizeof(SequenceCensus)}, at::kByte);
  const Tensor mask = resolved(padding);
  launch_rank_tokens(
      {describe(mask), batch, static_cast<int>(length), pointer_to<int32_t>(plan.ranks),
       pointer_to<SequenceCensus, uint8_t>(counted)},
      current_stream());
  const Tensor fetched = counted.cpu();
  const std::span census(reinterpret_cast<const SequenceCensus*>(fetched.const_data_ptr<uint8_t>()),
                         batch);

  // The lists go up in one copy, with `starts` first, where it is aligned.
  const Tensor lists = at::zeros({4 * batch + 1}, at::TensorOptions(at::kInt).pinned_memory(true));
  const std::span starts(lists.data_ptr<int32_t>(), batch + 1);
  const std::span first_rows(starts.data() + batch + 1, batch);
  const std::span order(first_rows.data() + batch, batch);
  put_longest_first(order, census);
  for (size_t place = 0; place < order.size(); ++place) {
    const SequenceCensus& sequence = census[order[place]];
    first_rows[order[place]] = starts[place];
    starts[place + 1] = starts[place] + sequence.length;
    plan.shortest = std::min<int64_t>(plan.shortest, sequence.length);
    plan.longest = std::max<int64_t>(plan.longest, sequence.length);
    plan.biased |= sequence.biased != 0;
    plan.moved |= sequence.moved != 0;
  }
  plan.tokens = starts.back();
  const auto uploaded =
      allocate(lists.sizes(), at::kInt).copy_(lists, true).split({batch + 1, batch, batch, batch});
  plan.starts = uploaded[0], plan.first_rows = uploaded[1];
  plan.order = uploaded[2], plan.stale = uploaded[3];
  return plan;
}

Tensor pack_tokens(const Tensor& padded, const PackingPlan& plan, bool batch_first,
                   const MaybeTensor& padding) {
  const OpScope scope(padded);
  const Tensor source = dense(padded);
  Tensor packed = allocate({1, plan.tokens, padded.size(2)}, padded.scalar_type());
  MoveParams params = describe_move(source, packed, plan, batch_first);
  const Tensor mask = padding ? resolved(*padding) : Tensor();
  if (mask.defined()) params.padding = describe(mask);
  launch_pack(params, current_stream());
  return packed;
}

Tensor unpack_tokens(const Tensor& packed, const PackingPlan& plan, bool batch_first) {
  const OpScope scope(packed);
  const Tensor source = dense(packed);
  Tensor padded = allocate(
      {plan.ranks.size(batch_first ? 0 : 1), plan.ranks.size(batch_first ? 1 : 0), packed.size(2)},
      packed.scalar_type());
  launch_unpack(describe_move(padded, source, plan, batch_first), current_stream());
  return padded;
}

Tensor spread_sequences(const Tensor& packed, const Tensor& starts, int64_t longest) {
  Tensor padded = allocate({starts.numel() - 1, longest, packed.size(2)}, packed.scalar_type());
  launch_unpack(describe_move(padded, packed, starts, true), current_stream());
  return padded;
}

Tensor join_sequences(const Tensor& padded, const Tensor& starts, int64_t tokens) {
  Tensor packed = allocate({1, tokens, padded.size(2)}, padded.scalar_type());
  launch_pack(describe_move(padded, packed, starts, true), current_stream());
  return packed;
}

}  // namespace tileformer
