// What the roles of the forward kernel pass to each other: see forward.cu.
#pragma once

#include "common/hopper/roles.cuh"
#include "kernels/attention/hopper/launch.cuh"
#include "kernels/attention/masking.cuh"

namespace tileformer::hopper {

struct ForwardLaunch {
  CUtensorMap query, key, value;
  AttentionParams params;
  WorkOrder order;
  Divisor units_each;  // the most in an item
  Divisor result_heads, key_splits, heads_per_key_head;
};

// A unit of 64 queries for each warpgroup, or for fewer. The units go round the groups from where
// the last item left off, so that items of two units keep three groups busy.
struct alignas(16) ForwardItem {
  int batch, head, first_query;
  int units;  // none ends the block
  int first_group;
  int queries, keys;
  float sink;
  int64_t first_row;  // the head's, for dropout
  void* out;          // the head's, as are these
  SoftmaxStatistics* statistics;
};

struct alignas(16) ForwardStep {
  int first_key;
  TileNeeds needs;  // an item that sees no key has one step, to skip
  int run;     // so many of the next steps have whole, plain tiles, no dropout, and are not last
  bool plain;  // see HeadMasking::is_plain
  bool last;
};

template <class Traits, class T>
struct ForwardStorage {
  static constexpr ForwardShape kShape = Traits::kShape;
  // An item is still read after its queries are released, and after the next one's.
  static constexpr int kItems = kShape.query_stages + 2;
  using QueryRing = Ring<kShape.query_stages>;
  using ItemPosition = typename Ring<kItems>::Position;
  using KeyRing = Ring<kShape.key_stages>;
  using ValueRing = Ring<kShape.value_stages>;

  T query[kShape.query_stages][kShape.groups][Traits::QueryTile::kSize];
  T key[kShape.key_stages][Traits::KeyTile::kSize];
  T value[kShape.value_stages][Traits::KeyTile::kSize];
  ForwardItem items[kItems];
  uint64_t dropout_key;
  ForwardStep steps[kShape.key_stages];
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
};

}  // namespace tileformer::hopper
