// What the roles of the backward kernel pass to each other: see backward.cu.
#pragma once

#include "common/hopper/roles.cuh"
#include "kernels/attention/dropout_tile.cuh"
#include "kernels/attention/hopper/launch.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/online_softmax.cuh"

namespace tileformer::hopper {

constexpr int kQueryTile = BackwardShape::kQueryTile;
constexpr int kKeyGroups = 2;
constexpr int kHelperWarps = kGroupWarps - 1;
constexpr int kNarrowStep = 16;  // for a length just past a tile

// A query's terms, in the form that costs least for most:
//
//   probability = 2^((score - far_reference) * score_unit + offset)
//   grad_score  = probability * (grad_prob * dropout's scale * spread - expected_grad)
//
// A plain query's far_reference is 0 and its spread 1.
struct ColumnTerms {
  float offset, expected_grad, far_reference, spread;

  __device__ __forceinline__ static ColumnTerms of(SoftmaxStatistics statistics,
                                                   float expected_grad, float score_unit) {
    const QueryTerms terms = QueryTerms::of(statistics, expected_grad, 1.f);
    const float exponent = statistics.reference * score_unit;
    const bool is_far = fabsf(exponent) > kLargestPlainExponent;
    return {-statistics.log2_total - (is_far ? 0.f : exponent), terms.expected_grad,
            is_far ? statistics.reference : 0.f, terms.grad_factor};
  }

  __device__ __forceinline__ bool is_plain() const { return far_reference == 0.f && spread == 1.f; }
};

// One float for each query of a tile, so that a lane reads four of its own columns at once.
struct alignas(16) ByColumn {
  float values[kQueryTile];

  __device__ __forceinline__ float& operator[](unsigned query) {
    return values[query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2];
  }

  // The lane's columns from 4 * index on.
  __device__ __forceinline__ float4 four(int index) const {
    return reinterpret_cast<const float4*>(values)[index * kQuadSize + lane_index() % kQuadSize];
  }
};

struct alignas(16) TileTerms {
  ByColumn offset, expected_grad, far_reference, spread;
  alignas(8) uint32_t has_odd[2];  // a query that is not plain, in each half of the tile

  // Thread `query` of two warps calls this.
  __device__ __forceinline__ void set(int query, const ColumnTerms& terms) {
    offset[query] = terms.offset, expected_grad[query] = terms.expected_grad;
    far_reference[query] = terms.far_reference, spread[query] = terms.spread;
    const bool any_is_odd = __any_sync(kWholeWarp, !terms.is_plain());
    if (query % kWarpSize == 0) has_odd[query / kWarpSize] = any_is_odd;
  }

  __device__ __forceinline__ bool are_plain() const { return (has_odd[0] | has_odd[1]) == 0; }
};

// How the blocks divide a head, and so how its query gradient is summed.
enum class Division : uint8_t {
  kWholeHeads,  // an item is all the key tiles of a head
  kAnyOrder,    // an item is one key tile
  kFixedOrder,  // likewise, and it adds to a tile of queries after the key tiles before it
};

struct BackwardLaunch {
  CUtensorMap query, key, value, grad_out, out;
  AttentionBackwardParams params;
  WorkOrder order;
  Divisor shares, heads_per_key_head;
  Division division;
  int query_tiles;   // of the longest sequence
  TileTerms* terms;  // by first_tile; null where the helper warps work them out
  int* visits;       // in fixed order: for each of those tiles and each warp, the key tiles so far
  // Partial query gradients, a tile at a time, in the order of the threads that hold them. For
  // whole heads [blocks, heads_per_share, query_tiles]; otherwise by first_tile.
  float4* partial_sums;

  __device__ __forceinline__ bool whole_heads() const { return division == Division::kWholeHeads; }

  // For whole heads, this block's first tile among the partial sums.
  __device__ __forceinline__ int first_own_tile() const {
    return blockIdx.x * params.heads_per_share * query_tiles;
  }

  __device__ __forceinline__ bool needs_helpers() const {
    return terms == nullptr || params.forward.dropout.active();
  }

  __device__ __forceinline__ int first_tile(int batch, int head) const {
    return first_query_tile<kQueryTile>(params.forward, batch, head);
  }
};

// All that a key group needs in an ordinary step, in one word: shared memory answers slowly while
// the tensor cores read it.
struct StepFlags {
  uint32_t groups : 2;  // of keys, that can see these queries; with none, nothing is loaded
  uint32_t ordinary_groups : 2;  // whose scores all exist and are plain, without dropout
  uint32_t opens_keys : 1;       // the first step on a new tile of keys, or the end
  uint32_t ends_block : 1;
  uint32_t has_queries : 1;  // otherwise it is there only to have the keys' zeros written
  uint32_t narrow : 1;       // at most kNarrowStep of the queries exist
  uint32_t keys : 8;         // that exist, in the tile
  uint32_t needs : 2;        // a TileNeeds
  uint32_t plain : 1;        // see HeadMasking::is_plain
  uint32_t first_visit : 1;  // for whole heads: of the steps that add to these queries' gradient
  uint32_t last_visit : 1;
  uint32_t only_adds : 1;  // to that gradient, for all the keys, and at any time
  uint32_t unused : 10;
};

// One tile of queries against the current tile of keys.
struct alignas(16) BackwardStep {
  StepFlags is;
  int sums;  // the queries' tile among the partial sums
  int first_query;
  int head, batch, first_key, queries, keys;
};

// Where a tile of keys gets its gradients.
struct alignas(16) KeyTarget {
  void* grad_key;
  void* grad_value;
  int rows;
};

template <class Traits, class T>
struct BackwardStorage {
  static constexpr BackwardShape kShape = Traits::kShape;
  static constexpr bool kKeepsTerms = kShape.kept_term_tiles > 0;
  using KeyRing = Ring<kShape.key_stages>;
  using StepRing = Ring<kShape.query_stages>;
  using ScoreRing = Ring<kShape.score_stages>;

  T key[kShape.key_stages][Traits::KeyTile::kSize];
  T value[kShape.key_stages][Traits::KeyTile::kSize];
  T query[kShape.query_stages][Traits::QueryTile::kSize];
  T grad_out[kShape.query_stages][Traits::QueryTile::kSize];
  T grad_scores[kShape.score_stages][Traits::ScoreTile::kSize];
  T out[kShape.query_stages][kKeepsTerms ? Traits::QueryTile::kSize : kChunk];
  TileTerms terms[kShape.query_stages];
  ColumnTerms kept_terms[kKeepsTerms ? kShape.kept_term_tiles * kQueryTile : 1];
  DropoutTile<kQueryTile, Traits::kKeyTile> keep_bits[kShape.query_stages];
  BackwardStep step[kShape.query_stages];
  KeyTarget key_target[kShape.key_stages];
  KeyRing keys;
  StepRing steps;
  Barrier prepared[kShape.query_stages];  // by the helper warps
  ScoreRing scores;
  Barrier has_probs[kShape.score_stages];  // for wide heads
};

}  // namespace tileformer::hopper
