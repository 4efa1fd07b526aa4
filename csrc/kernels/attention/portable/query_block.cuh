// A block that owns queries and streams keys and values: the forward, and the query gradient.
#pragma once

#include "kernels/attention/portable/pipeline.cuh"

namespace tileformer::portable {

template <class Traits, class T>
class QueryBlock {
 public:
  // Tiles run last to first, because under causality the last have the most work.
  __device__ __forceinline__ explicit QueryBlock(const AttentionParams& p)
      : p_(p),
        place_(p.heads, tiles(p)),
        queries_(p.queries, place_.batch),
        keys_(p.keys, place_.batch),
        first_query_((tiles(p) - 1 - place_.tile) * Traits::kRows) {}

  __host__ __device__ static int tiles(const AttentionParams& p) {
    return ceil_div(p.queries.length, Traits::kRows);
  }

  // How many of the block's rows exist; with packed tokens, possibly none.
  __device__ __forceinline__ int rows() const { return queries_.length() - first_query_; }

  __device__ __forceinline__ int64_t first_row() const {
    return first_score_row(p_, place_.batch, place_.head) + first_query_;
  }

  // The block's rows of a tensor that is laid out like the queries.
  __device__ __forceinline__ GlobalMatrix<T> own(const HeadTensor& tensor, int columns) const {
    return queries_.matrix<T>(tensor, place_.head, columns).from(first_query_);
  }

  // Calls `consume(scores, stage)` for each step of keys that this warp can see. The scores are
  // masked; the stage's tiles 0 and 1 hold the keys and the values.
  template <class Ready, class Consume>
  __device__ __forceinline__ void stream_keys(Ready ready, Consume consume) const {
    using Streamed = typename Traits::StreamedTile;
    constexpr int kStep = Traits::kStep;
    auto& shared = shared_storage<Traits, T>();
    const HeadMasking masking(p_, place_.batch, place_.head, queries_.length(), keys_.length());
    const int key_head = place_.head / p_.heads_per_key_head;
    const GlobalMatrix<T> gK = keys_.matrix<T>(p_.key, key_head, p_.head_size);
    const GlobalMatrix<T> gV = keys_.matrix<T>(p_.value, key_head, p_.value_size);
    const Span block_queries{first_query_, first_query_ + Traits::kRows};
    const int warp_query = first_query_ + first_warp_row<Traits>();
    const uint64_t dropout_key = p_.dropout.key();

    load_tile_async<typename Traits::ResidentTile, kThreads>(shared.resident[0],
                                                             own(p_.query, p_.head_size));
    ResidentOperand<Traits, T> rQ(shared.resident[0], first_warp_row<Traits>());
    stream_steps<kStep>(
        {0, masking.end_key(block_queries.end)},
        [&](int key) {
          return masking.needs(block_queries, {key, key + kStep});
        },
        [&](int key, int stage) {
          load_tile_async<Streamed, kThreads>(shared.streamed[stage][0], gK.from(key));
          load_tile_async<Streamed, kThreads>(shared.streamed[stage][1], gV.from(key));
          if (!p_.dropout.active()) return;
          shared.keep_bits[stage].template draw<kThreads>(threadIdx.x, p_.dropout, dropout_key,
                                                          first_row(), key);
        },
        [&] {
          rQ.load();
          ready();
        },
        [&](int key, int stage, TileNeeds needs) {
          if (!masking.reaches({warp_query, warp_query + Traits::kWarpRows}, {key, key + kStep})) {
            return;
          }
          typename Traits::Scores scores;
          multiply_by_transpose<Streamed>(scores, rQ, shared.streamed[stage][0]);
          masking.apply<false>(scores, warp_query, key, needs);
          consume(scores, stage);
        });
  }

 private:
  const AttentionParams& p_;
  BlockPlace place_;
  Sequence queries_;
  Sequence keys_;
  int first_query_;
};

}  // namespace tileformer::portable
