// The forward's producer thread, which plans the items and their steps, and loads them. Short
// sequences wait for it, so every instruction counts.
#pragma once

#include "kernels/attention/hopper/forward_storage.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
class ForwardProducer {
  using Shared = ForwardStorage<Traits, T>;
  static constexpr int kGroups = Traits::kGroups;
  static constexpr int kKeyTile = Traits::kKeyTile;
  // Such groups multiply by one step's keys and the previous step's values together.
  static constexpr bool kInTurns = Traits::kPace == Pace::kInTurns;

 public:
  __device__ __forceinline__ explicit ForwardProducer(const ForwardLaunch& launch)
      : launch_(launch), p_(launch.params) {}

  __device__ __forceinline__ void run() {
    Shared& shared = shared_storage<Shared>();
    const WorkOrder& order = launch_.order;
    const int result_heads = launch_.result_heads.value();
    shared.dropout_key = p_.dropout.key();
    int first_group = 0;
    for (int index = blockIdx.x; index < order.size(); index = order.index_after(index)) {
      const WorkItem work = order.item(index);
      // From the end, which the projection has left in L2; but packed sequences come longest first.
      const int place = launch_.result_heads.quotient(work.head),
                result_head = work.head - place * result_heads;
      const int batch = p_.queries.starts ? place : p_.batch - 1 - place;
      const int head = launch_.key_splits.quotient(result_head),
                split = result_head - head * p_.key_splits;
      const Sequence queries(p_.queries, batch);
      const Span units = units_of(order.tiles.value() - 1 - work.tile, queries.length());
      if (units.begin >= units.end) continue;
      const ForwardItem item{
          batch,
          head,
          units.begin * kGroupRows,
          units.end - units.begin,
          first_group,
          queries.length(),
          Sequence(p_.keys, batch).length(),
          split == 0 ? p_.sink_score(head) : -INFINITY,
          first_score_row(p_, batch, head),
          queries.matrix<T>(p_.out, result_head, 0).data,
          p_.statistics + first_statistic(p_.queries, result_heads, batch, result_head)};
      send_queries(item);
      send_steps(item, split);
      first_group = (first_group + item.units) % kGroups;
    }
    send_queries({});
    if constexpr (kInTurns) {
      send_nothing(shared.keys, key_);
      send_previous_values();
    }
  }

 private:
  // Free groups get four units as two items of two, and not as three and one.
  __device__ __forceinline__ Span units_of(int tile, int queries) const {
    const int units = ceil_div(queries, kGroupRows);
    if constexpr (kInTurns)
      return {tile * kGroups, tile * kGroups < units ? (tile + 1) * kGroups : 0};
    const int each = launch_.units_each.value();
    const int tiles = launch_.units_each.quotient(units + each - 1);
    const int short_tiles = tiles * each - units;
    const auto start = [&](int t) { return min(t * each - min(t, short_tiles), units); };
    return tiles == 1 ? Span{tile * units, units} : Span{start(tile), start(tile + 1)};
  }

  template <class Ring>
  __device__ __forceinline__ static void send_nothing(Ring& ring, typename Ring::Position& at) {
    ring.await_empty(at);
    ring.full(at).arrive();
    at.advance();
  }

  __device__ __forceinline__ void send_queries(const ForwardItem& item) {
    using Tile = typename Traits::QueryTile;
    Shared& shared = shared_storage<Shared>();
    shared.queries.await_empty(query_);
    shared.items[item_.stage] = item;
    item_.advance();
    Barrier& full = shared.queries.full(query_);
    full.arrive_expecting(item.units * kTileBytes<Tile>);
    HeadPlace place = place_of(p_.queries, item.batch, item.head, item.first_query);
#pragma unroll 1
    for (int unit = 0; unit < item.units; ++unit, place.row += kGroupRows) {
      load_tile<Tile>(shared.query[query_.stage][unit], launch_.query, place, full);
    }
    query_.advance();
  }

  // Each step is held back until the next is found, so that it can say whether it is the last.
  __device__ __forceinline__ void send_steps(const ForwardItem& item, int split) {
    const HeadMasking<T> masking(p_, item.batch, item.head, item.queries, item.keys);
    const Span queries{item.first_query, item.first_query + item.units * kGroupRows};
    const Span keys = keys_of_split<kKeyTile>(masking.keys_of(queries), split, p_.key_splits);
    const bool has_runs = Traits::kShape.has_runs && !p_.masking.has_masks() && !p_.scales_first &&
                          !p_.dropout.active();
    const int end_of_runs = min(masking.end_key(queries.begin + 1), keys.end - 1);
    ForwardStep held{0, kSkipTile};
#pragma unroll 1
    for (int key = keys.begin; !held.last; key += kKeyTile) {
      held.last = key >= keys.end;
      const Span tile{key, key + kKeyTile};
      const TileNeeds needs = held.last ? 0 : masking.needs(queries, tile);
      if (needs == kSkipTile) continue;
      if (held.needs != kSkipTile || held.last) send_step(item, held);
      held.first_key = key, held.needs = needs;
      held.run = has_runs && masking.covers(queries, {tile.end, tile.end + kKeyTile})
                     ? max(end_of_runs - tile.end, 0) / kKeyTile
                     : 0;
      // Free groups see to the sequence's end themselves.
      held.plain = masking.is_plain(queries, tile, needs) && (!kInTurns || tile.end <= item.keys);
    }
  }

  __device__ __forceinline__ void send_step(const ForwardItem& item, const ForwardStep& step) {
    using Tile = typename Traits::KeyTile;
    Shared& shared = shared_storage<Shared>();
    const HeadPlace place = place_of(
        p_.keys, item.batch, launch_.heads_per_key_head.quotient(item.head), step.first_key);
    shared.keys.await_empty(key_);
    shared.steps[key_.stage] = step;
    shared.keys.full(key_).arrive_expecting(kTileBytes<Tile>);
    load_tile<Tile>(shared.key[key_.stage], launch_.key, place, shared.keys.full(key_));
    key_.advance();
    if constexpr (!kInTurns) return send_values(place);
    send_previous_values();
    previous_ = place;
  }

  __device__ __forceinline__ void send_previous_values() {
    if (previous_.row >= 0) return send_values(previous_);
    send_nothing(shared_storage<Shared>().values, value_);
  }

  __device__ __forceinline__ void send_values(const HeadPlace& place) {
    using Tile = typename Traits::KeyTile;
    Shared& shared = shared_storage<Shared>();
    shared.values.await_empty(value_);
    shared.values.full(value_).arrive_expecting(kTileBytes<Tile>);
    load_tile<Tile>(shared.value[value_.stage], launch_.value, place, shared.values.full(value_));
    value_.advance();
  }

  const ForwardLaunch& launch_;
  const AttentionParams& p_;
  typename Shared::QueryRing::Position query_;
  typename Shared::ItemPosition item_;
  typename Shared::KeyRing::Position key_;
  typename Shared::ValueRing::Position value_;
  HeadPlace previous_{-1};
};

}  // namespace tileformer::hopper
