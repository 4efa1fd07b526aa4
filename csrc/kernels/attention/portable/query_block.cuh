// A block that owns queries and streams keys and values: the forward, and the query gradient.
#pragma once

#include "kernels/attention/portable/pipeline.cuh"

namespace tileformer::portable {

template <class Traits, class T>
class QueryBlock {
  using Streamed = typename Traits::StreamedTile;
  static constexpr int kStep = Traits::kStep;

 public:
  // Tiles run last to first, because under causality the last have the most work.
  __device__ __forceinline__ explicit QueryBlock(const AttentionParams& p)
      : p_(p),
        place_(p.heads * p.key_splits, tiles(p), p.masking.band.is_bounded()),
        head_(p.key_splits == 1 ? place_.head : place_.head / p.key_splits),
        queries_(p.queries, place_.batch),
        first_query_((tiles(p) - 1 - place_.tile) * Traits::kRows),
        warp_row_(first_warp_row<Traits>()),
        gK_(Sequence(p.keys, place_.batch)
                .matrix<T>(p.key, head_ / p.heads_per_key_head, p.head_size)),
        gV_(Sequence(p.keys, place_.batch)
                .matrix<T>(p.value, head_ / p.heads_per_key_head, p.value_size)),
        masking_(p, place_.batch, head_, queries_.length(), gK_.rows) {}

  __host__ __device__ static int tiles(const AttentionParams& p) {
    return ceil_div(p.queries.length, Traits::kRows);
  }

  // How many of the block's rows exist; with packed tokens, possibly none.
  __device__ __forceinline__ int rows() const { return queries_.length() - first_query_; }
  __device__ __forceinline__ int warp_row() const { return warp_row_; }

  __device__ __forceinline__ int64_t first_statistic() const {
    return tileformer::first_statistic(p_.queries, p_.heads * p_.key_splits, place_.batch,
                                       place_.head) +
           first_query_;
  }

  __device__ __forceinline__ float sink() const {
    return split() == 0 ? p_.sink_score(head_) : -INFINITY;
  }

  // The block's rows of a tensor that is laid out like the output.
  __device__ __forceinline__ GlobalMatrix<T> own(const HeadTensor& tensor, int columns) const {
    return queries_.matrix<T>(tensor, place_.head, columns).from(first_query_);
  }

  __device__ __forceinline__ auto steps() const {
    const Span queries{first_query_, first_query_ + Traits::kRows};
    const auto needs_at = [this, queries](int key) {
      return masking_.needs(queries, {key, key + kStep});
    };
    return Steps<kStep, decltype(needs_at)>(
        keys_of_split<kStep>(masking_.keys_of(queries), split(), p_.key_splits), needs_at);
  }

  __device__ __forceinline__ void fetch_queries() const {
    load_tile_async<typename Traits::ResidentTile, kThreads>(
        shared().resident[0], queries_.matrix<T>(p_.query, head_, p_.head_size).from(first_query_));
  }

  __device__ __forceinline__ void fetch_keys(int key, int stage) const {
    load_tile_async<Streamed, kThreads>(shared().streamed[stage][0], gK_.from(key));
  }

  // With their dropout bits.
  __device__ __forceinline__ void fetch_values(int key, int stage) const {
    load_tile_async<Streamed, kThreads>(shared().streamed[stage][1], gV_.from(key));
    if (!p_.dropout.active()) return;
    shared().keep_bits[stage].template draw<kThreads>(
        threadIdx.x, p_.dropout, p_.dropout.key(),
        first_score_row(p_, place_.batch, head_) + first_query_, key);
  }

  // Whether this warp can see any of the step's keys.
  __device__ __forceinline__ bool sees(int key) const {
    const int query = first_query_ + warp_row_;
    return masking_.reaches({query, query + Traits::kWarpRows}, {key, key + kStep});
  }

  __device__ __forceinline__ void mask(typename Traits::Scores& scores, int key,
                                       TileNeeds needs) const {
    masking_.template apply<false, Streamed::kColumns != 64>(scores, first_query_ + warp_row_, key,
                                                             needs);
  }

  __device__ __forceinline__ void drop(typename Traits::Scores& scores, int stage) const {
    if (!p_.dropout.active()) return;
    scores.for_each([&](int i, int j, float& value) {
      if (!shared().keep_bits[stage].keeps(warp_row_, lane_index(), i, j)) value = 0.f;
    });
  }

 private:
  __device__ __forceinline__ static auto& shared() { return shared_storage<Traits, T>(); }
  __device__ __forceinline__ int split() const { return place_.head - head_ * p_.key_splits; }

  const AttentionParams& p_;
  BlockPlace place_;  // its heads are those of the output
  int head_;
  Sequence queries_;
  int first_query_;
  int warp_row_;
  GlobalMatrix<T> gK_;
  GlobalMatrix<T> gV_;
  HeadMasking<T> masking_;
};

}  // namespace tileformer::portable
