// What the roles of the backward kernel pass to each other: see backward.cu.
#pragma once

#include "common/hopper/roles.cuh"
#include "kernels/attention/dropout_tile.cuh"
#include "kernels/attention/hopper/launch.cuh"
#include "kernels/attention/masking.cuh"

namespace tileformer::hopper {

constexpr int kQueryTile = BackwardShape::kQueryTile;
constexpr int kKeyGroups = BackwardShape::kGroups;
constexpr int kHelperWarps = kGroupWarps - 1;
constexpr int kNarrowStep = 16;  // for a length just past a tile

// The QueryTerms of a tile, arranged so that a lane reads two neighbouring queries' at once.
struct alignas(16) TileTerms {
  SoftmaxStatistics statistics[kQueryTile];
  float2 gradient[kQueryTile];  // expected_grad and grad_factor

  // These give a query past the end no probability, without masking.
  __device__ __forceinline__ static SoftmaxStatistics absent() { return {0.f, INFINITY}; }

  __device__ __forceinline__ void set(int row, const QueryTerms& terms) {
    statistics[row] = terms.statistics;
    gradient[row] = {terms.expected_grad, terms.grad_factor};
  }

  __device__ __forceinline__ QueryTerms get(int row) const {
    return {statistics[row], gradient[row].x, gradient[row].y};
  }
};

struct BackwardLaunch {
  CUtensorMap query, key, value, grad_out, out;
  AttentionBackwardParams params;
  WorkOrder order;
  bool whole_heads;  // an item is all the key tiles of a head; otherwise it is one
  int query_tiles;
  TileTerms* terms;  // [batch, heads, query_tiles]; null where the helper warps work them out
  // Partial query gradients, a tile at a time, in the order of the threads that hold them. For
  // whole heads [blocks, heads_per_key_head, query_tiles]; otherwise [batch, heads, query_tiles].
  float4* partial_sums;

  __device__ __forceinline__ bool needs_helpers() const {
    return terms == nullptr || params.forward.dropout.active();
  }
};

// All that a key group needs in an ordinary step, in one word: shared memory answers slowly while
// the tensor cores read it.
struct StepFlags {
  uint32_t groups : 2;      // of keys, that can see these queries; with none, nothing was loaded
  uint32_t opens_keys : 1;  // the first step on a new tile of keys, or the end
  uint32_t ends_block : 1;
  uint32_t narrow : 1;       // at most kNarrowStep of the queries exist
  uint32_t plain : 1;        // no mask, and no causality, touches a score
  uint32_t first_visit : 1;  // of the steps that add to these queries' gradient
  uint32_t last_visit : 1;
  uint32_t keys : 8;  // that exist, in the tile
};

// One tile of queries against the current tile of keys.
struct alignas(16) BackwardStep {
  StepFlags is;
  int batch, head, first_query;
  int own_tile;  // the queries', among those that share the head's keys
  int first_key, queries, keys;
  TileNeeds needs;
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
  TileTerms kept_terms[kKeepsTerms ? kShape.kept_term_tiles : 1];
  DropoutTile<kQueryTile, kKeyTile> keep_bits[kShape.query_stages];
  BackwardStep step[kShape.query_stages];
  KeyTarget key_target[kShape.key_stages];
  KeyRing keys;
  StepRing steps;
  Barrier prepared[kShape.query_stages];  // by the helper warps
  ScoreRing scores;
};

}  // namespace tileformer::hopper
