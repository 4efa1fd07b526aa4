// The warpgroup of the backward that forms grad_query += grad_scores @ key.
//
// Between key tiles the sum waits in global memory, in float32. When the block owns the whole head,
// one thread alone adds to each value, in a fixed order, and the last visit writes the result.
// Otherwise several blocks add to it, in any order, and a last kernel rounds it.
#pragma once

#include "common/fragment_store.cuh"
#include "common/hopper/group_mma.cuh"
#include "kernels/attention/hopper/backward_storage.cuh"

namespace tileformer::hopper {

// One thread's share of a tile of partial sums: four values for every eight columns.
template <int kHeadSize>
class PartialSums {
 public:
  __device__ __forceinline__ PartialSums(float4* tiles, int64_t tile)
      : own_(tiles + tile * (kQueryTile * kHeadSize / 4) + threadIdx.x % kGroupThreads) {}

  // Calls `visit(address, a, b, c, d)` for the columns that `sums` holds, from `first_column` on.
  template <int kColumns, class Visit>
  __device__ __forceinline__ void pair_with(GroupResult<kColumns>& sums, int first_column,
                                            Visit visit) const {
#pragma unroll
    for (int n = 0; n < kColumns / kChunk; ++n) {
      visit(own_ + (first_column / kChunk + n) * kGroupThreads, sums.atom(0, n, 0),
            sums.atom(0, n, 1), sums.atom(0, n, 2), sums.atom(0, n, 3));
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void load(GroupResult<kColumns>& sums, int first_column) const {
    pair_with(sums, first_column, [](float4* from, float& a, float& b, float& c, float& d) {
      const float4 four = __ldcg(from);
      a = four.x, b = four.y, c = four.z, d = four.w;
    });
  }

  template <int kColumns>
  __device__ __forceinline__ void store(GroupResult<kColumns>& sums, int first_column) const {
    pair_with(sums, first_column, [](float4* to, float a, float b, float c, float d) {
      __stcg(to, {a, b, c, d});
    });
  }

  template <int kColumns>
  __device__ __forceinline__ void add(GroupResult<kColumns>& sums, int first_column) const {
    pair_with(sums, first_column, [](float4* to, float a, float b, float c, float d) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b),
                   "f"(c), "f"(d)
                   : "memory");
    });
  }

 private:
  float4* own_;
};

template <class Traits, class T>
class QueryGradientGroup {
  using Shared = BackwardStorage<Traits, T>;
  static constexpr int kColumns = Traits::kShape.query_gradient_columns;

 public:
  __device__ __forceinline__ explicit QueryGradientGroup(const BackwardLaunch& launch)
      : launch_(launch), p_(launch.params.forward) {}

  __device__ __forceinline__ void run() {
    Shared& shared = shared_storage<Shared>();
    shared.steps.await_full(step_);
    while (!step().is.ends_block) {
      shared.keys.await_full(keys_);
      do {
        accumulate();
        shared.steps.await_full(step_);
      } while (!step().is.opens_keys);
      shared.keys.release(keys_);
    }
  }

 private:
  __device__ __forceinline__ const BackwardStep& step() const {
    return shared_storage<Shared>().step[step_.stage];
  }

  __device__ __forceinline__ void accumulate() {
    Shared& shared = shared_storage<Shared>();
    const BackwardStep at = step();
    shared.steps.release(step_);
    const bool whole_heads = launch_.whole_heads;
    const int64_t tile =
        whole_heads
            ? int64_t{blockIdx.x} * p_.heads_per_key_head * launch_.query_tiles + at.own_tile
            : int64_t{at.batch * p_.heads + at.head} * launch_.query_tiles +
                  at.first_query / kQueryTile;
    const PartialSums<Traits::kSize> partial(launch_.partial_sums, tile);
    const bool finishes = whole_heads && at.is.last_visit;

#pragma unroll 1
    for (int column = 0; column < Traits::kSize; column += kColumns) {
      GroupResult<kColumns> sums;
      if (finishes && !at.is.first_visit) partial.load(sums, column);
      if (column == 0) shared.scores.await_full(scores_);
      multiply(sums, column, at.is.groups);
      if (column + kColumns == Traits::kSize) shared.scores.release(scores_);

      if (finishes) {
        const int warp_query = at.first_query + threadIdx.x % kGroupThreads / kWarpSize * kWarpRows;
        store_fragments(sums, p_.scale,
                        Sequence(p_.queries, at.batch)
                            .matrix<T>(launch_.params.grad_query, at.head, p_.head_size)
                            .from(warp_query, column));
      } else if (at.is.groups > 0) {
        whole_heads&& at.is.first_visit ? partial.store(sums, column) : partial.add(sums, column);
      }
    }
  }

  __device__ __forceinline__ void multiply(GroupResult<kColumns>& sums, int column, int groups) {
    Shared& shared = shared_storage<Shared>();
    const ByColumns<T, typename Traits::ScoreTile> grad_scores(shared.grad_scores[scores_.stage]);
    const ByColumns<T, typename Traits::KeyTile> keys(shared.key[keys_.stage], column);
    pin(sums);
    if (groups == kKeyGroups) {
      start_product<kKeyTile>(sums, grad_scores, keys, true);
      await_products(sums);
    } else if (groups == 1) {
      start_product<kGroupRows>(sums, grad_scores, keys, true);
      await_products(sums);
    }
  }

  const BackwardLaunch& launch_;
  const AttentionParams& p_;
  typename Shared::KeyRing::Position keys_;
  typename Shared::StepRing::Position step_;
  typename Shared::ScoreRing::Position scores_;
};

}  // namespace tileformer::hopper
