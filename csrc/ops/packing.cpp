#include "ops/packing.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

#include "kernels/packing/packing.h"
#include "ops/masks.h"
#include "tuning/host.h"

namespace tileformer {
namespace {

constexpr int64_t kMostTokens = std::numeric_limits<int32_t>::max() / 2;

ScoreMask describe(const Tensor& padding, bool true_keeps) {
  const auto [kind, strides, sizes] =
      layout_of_mask(padding, {padding.size(0), 1, 1, padding.size(3)}, true_keeps);
  return {address(padding, padding.scalar_type()), kind, strides[0], 0, 0, strides[3]};
}

// Attention hands out its work in this order.
void put_longest_first(std::span<int32_t> order, std::span<const SequenceCensus> census) {
  if (order.size() > tuning::kMostSortedSequences) return;
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return census[a].length > census[b].length; });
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
  const DType dtype = dtype_of(packed);
  return {.batch = batch,
          .length = length,
          .batch_first = batch_first,
          .token_bytes = width * size_of(dtype),
          .ranks = pointer_to<int32_t>(plan.ranks),
          .first_rows = pointer_to<int32_t>(plan.first_rows),
          .padded = address(padded, dtype),
          .packed = address(packed, dtype),
          .stale = pointer_to<int32_t>(plan.stale),
          .biased = plan.biased};
}

}  // namespace

PackingPlan plan_packing(const Tensor& padding, bool true_keeps, bool sorts) {
  const OpScope scope(padding);
  const int64_t batch = padding.size(0);
  const int64_t length = padding.size(3);
  TORCH_CHECK(padding.numel() <= kMostTokens, "tileformer: skip_padding got ", padding.numel(),
              " positions, but takes at most ", kMostTokens);
  PackingPlan plan{
      .ranks = allocate({batch, length}, at::kInt), .shortest = length, .true_keeps = true_keeps};
  const Tensor counted = allocate({batch, sizeof(SequenceCensus)}, at::kByte);
  const Tensor mask = resolved(padding);
  launch_rank_tokens(
      {describe(mask, true_keeps), batch, static_cast<int>(length), pointer_to<int32_t>(plan.ranks),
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
  std::iota(order.begin(), order.end(), 0);
  if (sorts) put_longest_first(order, census);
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
  if (mask.defined()) params.padding = describe(mask, plan.true_keeps);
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

}  // namespace tileformer
