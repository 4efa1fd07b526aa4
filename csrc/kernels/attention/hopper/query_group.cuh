// The warpgroup of the backward that forms grad_query += grad_scores @ key.
//
// Between key tiles the sum waits in global memory, in float32. When the block owns the whole head,
// one thread alone adds to each value, in a fixed order, and the last visit writes the result.
// Otherwise several blocks add to it, and a last kernel rounds it.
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
      : own_(tiles + tile * (kQueryTile * kHeadSize / 4) +
             (threadIdx.x / kWarpSize % kGroupWarps * kWarpFours + lane_index())) {}

  // These take the next columns in turn.
  __device__ __forceinline__ void skip(int columns) { own_ += columns / kChunk * kWarpSize; }

  template <int kColumns>
  __device__ __forceinline__ void load(GroupResult<kColumns>& sums) const {
    pair_with(sums, [](float4* from, float& a, float& b, float& c, float& d) {
      const float4 four = __ldcg(from);
      a = four.x, b = four.y, c = four.z, d = four.w;
    });
  }

  template <int kColumns>
  __device__ __forceinline__ void store(GroupResult<kColumns>& sums) const {
    pair_with(sums, [](float4* to, float a, float b, float c, float d) {
      __stcg(to, {a, b, c, d});
    });
  }

  template <int kColumns>
  __device__ __forceinline__ void add(GroupResult<kColumns>& sums) const {
    pair_with(sums, [](float4* to, float a, float b, float c, float d) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b),
                   "f"(c), "f"(d)
                   : "memory");
    });
  }

 private:
  static constexpr int kWarpFours = kWarpRows * kHeadSize / 4;

  // Calls `visit(address, a, b, c, d)` for the columns that `sums` holds.
  template <int kColumns, class Visit>
  __device__ __forceinline__ void pair_with(GroupResult<kColumns>& sums, Visit visit) const {
#pragma unroll
    for (int n = 0; n < kColumns / kChunk; ++n) {
      visit(own_ + n * kWarpSize, sums.atom(0, n, 0), sums.atom(0, n, 1), sums.atom(0, n, 2),
            sums.atom(0, n, 3));
    }
  }

  float4* own_;
};

template <class Traits, class T>
class QueryGradientGroup {
  using Shared = BackwardStorage<Traits, T>;
  static constexpr int kColumns = Traits::kShape.query_gradient_columns;
  using Sums = GroupResult<kColumns>;

 public:
  __device__ __forceinline__ explicit QueryGradientGroup(const BackwardLaunch& launch)
      : launch_(launch), p_(launch.params.forward) {}

  __device__ __forceinline__ void run() {
    Shared& shared = shared_storage<Shared>();
    for (bool has_keys = false;;) {
      shared.steps.await_full(step_);
      const StepFlags is = shared.step[step_.stage].is;
      PartialSums<Traits::kSize> partial(launch_.partial_sums, shared.step[step_.stage].sums);
      if (__builtin_expect(is.opens_keys, false)) {
        if (has_keys) shared.keys.release(keys_);
        if (is.ends_block) break;
        shared.keys.await_full(keys_);
        has_keys = true;
      }
      is.only_adds ? add(partial) : visit(partial);
    }
  }

 private:
  __device__ __forceinline__ void await_scores() {
    shared_storage<Shared>().scores.await_full(scores_);
    fence_for_async_proxy();
  }

  __device__ __forceinline__ void add(PartialSums<Traits::kSize> partial) {
    Shared& shared = shared_storage<Shared>();
    shared.steps.release(step_);
    await_scores();
#pragma unroll
    for (int column = 0; column < Traits::kSize; column += kColumns, partial.skip(kColumns)) {
      Sums sums(Unwritten{});
      multiply<Traits::kKeyTile>(sums, column, false);
      if (column + kColumns == Traits::kSize) shared.scores.release(scores_);
      partial.add(sums);
    }
  }

  __device__ __forceinline__ void visit(PartialSums<Traits::kSize> partial) {
    Shared& shared = shared_storage<Shared>();
    const BackwardStep at = shared.step[step_.stage];
    shared.steps.release(step_);
    const bool is_ordered = launch_.division == Division::kFixedOrder && at.is.has_queries;
    if (is_ordered) await_turn(at);

#pragma unroll 1
    for (int column = 0; column < Traits::kSize; column += kColumns, partial.skip(kColumns)) {
      Sums sums;
      if (at.is.last_visit && !at.is.first_visit) partial.load(sums);
      if (column == 0) await_scores();
      pin(sums);
      if (at.is.groups == 1) multiply<kGroupRows>(sums, column, true);
      if (!Traits::kIsWide && at.is.groups == 2) multiply<Traits::kKeyTile>(sums, column, true);
      if (column + kColumns == Traits::kSize) shared.scores.release(scores_);

      if (at.is.last_visit) {
        const int warp_query = at.first_query + threadIdx.x % kGroupThreads / kWarpSize * kWarpRows;
        store_fragments(sums, p_.scale,
                        Sequence(p_.queries, at.batch)
                            .matrix<T>(launch_.params.grad_query, at.head, p_.head_size)
                            .from(warp_query, column));
      } else if (at.is.groups > 0) {
        at.is.first_visit ? partial.store(sums) : partial.add(sums);
      }
    }
    if (is_ordered) end_turn(at);
  }

  template <int kKeys>
  __device__ __forceinline__ void multiply(Sums& sums, int column, bool accumulate) const {
    Shared& shared = shared_storage<Shared>();
    start_product<kKeys>(
        sums, ByColumns<T, typename Traits::ScoreTile>(shared.grad_scores[scores_.stage]),
        ByColumns<T, typename Traits::KeyTile>(shared.key[keys_.stage], column), accumulate);
    await_products(sums);
  }

  // A warp's sums are its own, and so is its count of visits.
  __device__ __forceinline__ int* visits(const BackwardStep& at) const {
    return launch_.visits + int64_t{at.sums} * kGroupWarps + threadIdx.x / kWarpSize % kGroupWarps;
  }

  __device__ __forceinline__ void await_turn(const BackwardStep& at) const {
    const int first_key =
        BandLimits(p_.masking.band, at.queries, at.keys).first_key(at.first_query);
    const int earlier = at.first_key / Traits::kKeyTile - first_key / Traits::kKeyTile;
    int count;
    do {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                   : "=r"(count)
                   : "l"(visits(at))
                   : "memory");
    } while (__any_sync(kWholeWarp, count != earlier));
  }

  __device__ __forceinline__ void end_turn(const BackwardStep& at) const {
    __syncwarp();
    if (lane_index() != 0) return;
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(visits(at)) : "memory");
  }

  const BackwardLaunch& launch_;
  const AttentionParams& p_;
  typename Shared::KeyRing::Position keys_;
  typename Shared::StepRing::Position step_;
  typename Shared::ScoreRing::Position scores_;
};

}  // namespace tileformer::hopper
