// The three warps that prepare a loaded step for the key groups: they draw its dropout bits, and
// for a short whole head work out its queries' terms. The key groups wait for them on every step,
// so a stage cannot be refilled under them.
#pragma once

#include "common/pack.cuh"
#include "kernels/attention/hopper/backward_storage.cuh"

namespace tileformer::hopper {

template <class Tile, class T>
__device__ __forceinline__ float dot_of_rows(const T* a, const T* b, int row) {
  float sums[2] = {};
#pragma unroll 4
  for (int column = 0; column < Tile::kColumns; column += kChunk) {
    const int offset = Tile::offset({0, column}, {row, 0});
    const auto left = Pack<T>::template load<true>(a + offset, kPackSize);
    const auto right = Pack<T>::template load<true>(b + offset, kPackSize);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i % 2] += left[i] * right[i];
  }
  return sums[0] + sums[1];
}

// Thread t looks after query t of each tile, so nobody else touches its kept terms.
template <class Traits, class T>
__device__ __forceinline__ void prepare_steps(const BackwardLaunch& launch, int thread) {
  using Shared = BackwardStorage<Traits, T>;
  Shared& shared = shared_storage<Shared>();
  const AttentionParams& p = launch.params.forward;
  const uint64_t key = p.dropout.key();
  const bool has_query = Shared::kKeepsTerms && launch.terms == nullptr && thread < kQueryTile;
  for (typename Shared::StepRing::Position at;; at.advance()) {
    shared.steps.await_full(at);
    const BackwardStep step = shared.step[at.stage];
    if (step.is.groups > 0) {
      const bool computes = has_query && step.is.first_visit;
      SoftmaxStatistics statistics = SoftmaxStatistics::empty();
      if (computes && step.first_query + thread < step.queries) {
        statistics =
            p.statistics[first_statistic(p, step.batch, step.head) + step.first_query + thread];
      }
      if (p.dropout.active()) {
        shared.keep_bits[at.stage].template draw<kHelperWarps * kWarpSize>(
            thread, p.dropout, key, first_score_row(p, step.batch, step.head) + step.first_query,
            step.first_key);
      }
      if (has_query) {
        ColumnTerms& kept =
            shared.kept_terms[(step.sums - launch.first_own_tile()) * kQueryTile + thread];
        const auto expected_grad = [&] {
          return dot_of_rows<typename Traits::QueryTile>(shared.grad_out[at.stage],
                                                         shared.out[at.stage], thread);
        };
        const ColumnTerms terms =
            computes ? kept = ColumnTerms::of(statistics, expected_grad(), p.score_unit) : kept;
        shared.terms[at.stage].set(thread, terms);
      }
    }
    shared.prepared[at.stage].arrive();
    if (step.is.ends_block) return;
  }
}

}  // namespace tileformer::hopper
