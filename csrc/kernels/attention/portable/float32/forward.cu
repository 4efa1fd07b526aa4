// out = softmax(scores) @ value in float32, with the softmax taken online as the keys stream past.
#include "kernels/attention/masking.cuh"
#include "kernels/attention/portable/float32/launch.cuh"
#include "kernels/attention/portable/float32/long_sum.cuh"
#include "kernels/attention/portable/float32/products.cuh"
#include "kernels/attention/portable/float32/softmax.cuh"

namespace tileformer::portable::float32 {

struct ForwardPlan {
  int tiles;  // of queries, in a head
  bool aligned;
};

namespace {

// A warp's rows of the output, while they are unnormalised.
template <class Traits>
class RunningOutput {
  using Result = typename Traits::Result;
  static constexpr int kLaneRows = Result::kLaneRows;

 public:
  __device__ __forceinline__ RunningOutput(float score_unit, float sink)
      : softmax_(score_unit, sink) {}

  // Unnormalised sums of huge values could overflow where their mean does not, so from the first
  // such value on, they are divided by a power of two above the number of keys.
  __device__ __forceinline__ void make_headroom(int keys) {
    if (weight_ != 1.f) return;
    weight_ = __int_as_float(__float_as_int(1.f) - ((32 - __clz(keys)) << 23));
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) shrink(i, weight_);
  }

  template <class Scores>
  __device__ __forceinline__ void absorb(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) shrink(i, softmax_.absorb(i, scores.at[i]));
  }

  template <class Probs>
  __device__ __forceinline__ void add(const Probs& probs, const float* values, bool has_huge) {
    add_product<typename Traits::Tile>(sum_, probs, values, 0, weight_, has_huge);
  }

  __device__ __forceinline__ void deposit(Bank<Result>& bank, bool first) {
    bank.deposit(sum_, first, [&](int i) { return since_banked_[i]; });
#pragma unroll
    for (float& factor : since_banked_) factor = 1.f;
  }

  __device__ __forceinline__ void withdraw(Bank<Result>& bank) {
    bank.withdraw(sum_, [&](int i) { return since_banked_[i]; });
  }

  // `statistics` may be null.
  __device__ __forceinline__ void store(const Rows& target, bool aligned, float dropout_scale,
                                        RowStatistics* statistics) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const RowStatistics own = softmax_.finish(i);
      shrink(i, own.inverse_total * (dropout_scale * fast_reciprocal(weight_)));
      const int row = fragment_row(lane_index(), i);
      if (statistics != nullptr && lane_index() % kQuadSize == 0 && row < target.rows) {
        statistics[row] = own;
      }
    }
    store_rows(sum_, target, aligned, false);
  }

 private:
  __device__ __forceinline__ void shrink(int i, float factor) {
    since_banked_[i] *= factor;
#pragma unroll
    for (float& value : sum_.at[i]) value *= factor;
  }

  CompensatedSoftmax<kLaneRows> softmax_;
  Result sum_;
  float since_banked_[kLaneRows] = {};  // how much the row has shrunk
  float weight_ = 1.f;
};

// Drops from a warp's probabilities, whose first column is `first_key` within the tile of bits.
template <class Probs, class KeepBits>
__device__ __forceinline__ void drop(Probs& probs, const KeepBits& bits, unsigned first_key) {
  const unsigned lane = lane_index();
  probs.for_each([&](int i, int j, float& prob) {
    const int key = fragment_column(0, j);
    const uint32_t word =
        bits.words[first_key / kKeepWordBits + key / kKeepWordBits][fragment_row(lane, i)];
    const uint32_t own = word >> (first_key % kKeepWordBits + fragment_column(lane, 0));
    if ((own & 1U << key % kKeepWordBits) == 0) prob = 0.f;
  });
}

}  // namespace

template <size_t kShape>
__global__ void __launch_bounds__(ForwardTraits<kShape>::kMostThreads,
                                  ForwardTraits<kShape>::kBlocks)
    attention_forward(const __grid_constant__ AttentionParams p, const ForwardPlan plan) {
  await_earlier_kernels();
  using Traits = ForwardTraits<kShape>;
  using Tile = typename Traits::Tile;
  constexpr int kStep = Traits::kStep;
  constexpr int kWarpRows = Traits::kWarpRows;
  const BlockPlace place(p.heads * p.key_splits, plan.tiles);  // with the output's heads
  const int head = p.key_splits == 1 ? place.head : place.head / p.key_splits;
  const int split = place.head - head * p.key_splits;
  const Sequence queries(p.queries, place.batch);
  const Sequence keys(p.keys, place.batch);
  // Tiles run last to first, because under causality the last have the most work.
  const int block_rows = warp_count() * kWarpRows;
  const int first_query = (plan.tiles - 1 - place.tile) * block_rows;
  if (first_query >= queries.length()) return;
  const Span block_queries{first_query, first_query + block_rows};
  const int warp = warp_index();
  const int warp_query = first_query + warp * kWarpRows;
  const int64_t warp_row = first_score_row(p, place.batch, head) + warp_query;
  const auto own = [&](const HeadTensor& tensor, int its_head, int columns) {
    return queries.matrix<float>(tensor, its_head, columns).from(warp_query);
  };
  const int key_head = p.heads_per_key_head == 1 ? head : head / p.heads_per_key_head;
  const HeadMasking<float> masking(p, place.batch, head, queries.length(), keys.length());
  const Span own_keys = keys_of_split<kStep>(masking.keys_of(block_queries), split, p.key_splits);
  const int end_key = own_keys.end;
  const int warp_end_key =
      warp_query < queries.length() ? masking.end_key(warp_query + kWarpRows) : 0;
  const uint64_t dropout_key = p.dropout.key();
  auto& shared = block_storage<Traits>();
  auto& own_shared = warp_storage<Traits>(warp);

  const WarpCopy<Tile> own_copy{0, 1, kWarpRows};
  own_copy.start(own_shared.queries, own(p.query, head, p.head_size), plan.aligned);
  ResidentRows<Tile, kWarpRows, Traits::kInRegisters> rQ(own_shared.queries);
  RunningOutput<Traits> out(p.score_unit, split == 0 ? p.sink_score(head) : -INFINITY);

  const Rows gK = keys.matrix<float>(p.key, key_head, p.head_size);
  const Rows gV = keys.matrix<float>(p.value, key_head, p.value_size);
  const auto copy_at = [&](int key) {
    return WarpCopy<Tile>{warp, warp_count(),
                          min(kStep, round_up(end_key - key, Traits::kLeastSlab))};
  };
  int next = own_keys.begin;
  TileNeeds next_needs = kSkipTile;
  const auto fetch_next = [&](int stage) {
    while (next < end_key &&
           (next_needs = masking.needs(block_queries, {next, next + kStep})) == kSkipTile) {
      next += kStep;
    }
    if (next >= end_key) return;
    copy_at(next).start(shared.keys[stage], gK.from(next), plan.aligned);
    copy_at(next).start(shared.values[stage], gV.from(next), plan.aligned);
  };
  fetch_next(0);
  await_warp_copies();
  const bool has_huge_query =
      own_copy.largest(own_shared.queries, own_shared.queries) > kLargestSplitInput;
  rQ.load();

  constexpr int kBankedSteps = kBankedTerms / kStep;
  Bank<typename Traits::Result> bank;
  unsigned steps = 0;
  for (; next < end_key; ++steps) {
    const int stage = steps % 2;
    const int first_key = next;
    const TileNeeds needs = next_needs;
    await_warp_copies();
    const float largest = copy_at(next).largest(shared.keys[stage], shared.values[stage]);
    // Also: everybody has left the other stage, which the next fetch overwrites.
    const bool has_huge = any_in_block(has_huge_query || largest > kLargestSplitInput);
    next += kStep;
    fetch_next(stage ^ 1);

    if (has_huge) out.make_headroom(keys.length());
    if (steps % kBankedSteps == 0 && steps > 0) out.deposit(bank, steps == kBankedSteps);
    const int visible = min(kStep, warp_end_key - first_key);
    if (p.dropout.active() && visible > 0) {
      own_shared.keep_bits.template draw<kWarpSize>(lane_index(), p.dropout, dropout_key, warp_row,
                                                    first_key);
      __syncwarp();
    }
    const auto attend = [&](auto scores, int key) {
      rQ.template multiply_by_transpose<false>(scores, shared.keys[stage] + key * Tile::kColumns,
                                               has_huge);
      masking.apply<false, true>(scores, warp_query, first_key + key, needs);
      out.absorb(scores);
      if (p.dropout.active()) drop(scores, own_shared.keep_bits, key);
      out.add(scores, shared.values[stage] + key * Tile::kColumns, has_huge);
    };
    int key = 0;
#pragma unroll 1
    for (; visible - key > Traits::kSlab - Traits::kLeastSlab; key += Traits::kSlab) {
      attend(Accumulator<kWarpRows, Traits::kSlab>(), key);
    }
    if constexpr (Traits::kLeastSlab < Traits::kSlab) {
#pragma unroll 1
      for (; key < visible; key += Traits::kLeastSlab) {
        attend(Accumulator<kWarpRows, Traits::kLeastSlab>(), key);
      }
    }
  }

  if (steps > kBankedSteps) out.withdraw(bank);
  auto* const statistics = reinterpret_cast<RowStatistics*>(p.statistics);
  out.store(own(p.out, place.head, p.value_size), plan.aligned, p.dropout.scale,
            statistics
                ? statistics +
                      first_statistic(p.queries, p.heads * p.key_splits, place.batch, place.head) +
                      warp_query
                : nullptr);
}

void launch_forward(const AttentionParams& p, cudaStream_t stream) {
  with_shape<kForwardShapes>(p, p.queries.length, [&](auto shape) {
    using Traits = ForwardTraits<shape.value>;
    const Tiling tiling = Tiling::of(Traits::kShape, p.queries.length);
    launch<Traits>(attention_forward<shape.value>, "attention_forward",
                   int64_t{p.batch} * p.heads * p.key_splits * tiling.tiles, tiling.warps, stream,
                   p, ForwardPlan{tiling.tiles, rows_are_aligned(p, {})});
  });
}

}  // namespace tileformer::portable::float32
