// The backward's producer warp, which plans the steps and loads them. Beside the busy warpgroups it
// gets about one instruction in ten cycles, so its lanes plan 32 steps at once.
#pragma once

#include "kernels/attention/hopper/backward_storage.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
class BackwardProducer {
  using Shared = BackwardStorage<Traits, T>;
  static constexpr int kKeyTile = Traits::kKeyTile;

 public:
  __device__ __forceinline__ explicit BackwardProducer(const BackwardLaunch& launch)
      : launch_(launch), p_(launch.params.forward) {}

  __device__ __forceinline__ void run() {
    const WorkOrder& order = launch_.order;
    int index = lane_index() == 0 ? order.first_index() : 0;
    while ((index = __shfl_sync(kWholeWarp, index, 0)) < order.size()) {
      const WorkItem work = order.item(index);
      const int batch = launch_.shares.quotient(work.head),
                share = launch_.shares.remainder(work.head);
      const int keys = Sequence(p_.keys, batch).length();
      BackwardStep step{.batch = batch,
                        .first_key = work.tile * kKeyTile,
                        .queries = Sequence(p_.queries, batch).length(),
                        .keys = keys};
      const int end = launch_.whole_heads() ? max(keys, 1) : min(keys, step.first_key + 1);
#pragma unroll 1
      for (; step.first_key < end; step.first_key += kKeyTile) send_key_tile(step, share);
      if (lane_index() == 0) index = order.index_after(index);
    }
    send_step({.is = {.opens_keys = true, .ends_block = true}}, {}, 0);
  }

 private:
  // Every tile of keys gets a step, and with whole heads every tile of queries does, even if it is
  // an empty one: their gradients must be written.
  __device__ __forceinline__ void send_key_tile(BackwardStep step, int share) {
    // A whole head's queries are swept back and forth, so that each sweep starts on what is in L2.
    // In fixed order, causal key tiles would wait for each other if they began at the diagonal.
    const bool backwards = launch_.whole_heads() ? step.first_key / kKeyTile % 2 == 1
                                                 : launch_.division == Division::kFixedOrder;
    const Span queries = launch_.whole_heads() && step.first_key == 0
                             ? Span{0, step.queries}
                             : BandLimits(p_.masking.band, step.queries, step.keys)
                                   .queries_of({step.first_key, step.first_key + kKeyTile});
    const int begin = queries.begin / kQueryTile, end = ceil_div(queries.end, kQueryTile);
    const auto tile_at = [&](int count) { return backwards ? end - 1 - count : begin + count; };
    const int members = launch_.params.heads_per_share;
    bool opens_keys = true;
#pragma unroll 1
    for (int member = 0; member < members; ++member) {
      step.head = share * members + member;
#pragma unroll 1
      for (int base = 0; base < end - begin; base += kWarpSize) {
        const int own = base + lane_index();
        const StepFlags planned = own < end - begin ? plan(step, tile_at(own)) : StepFlags{};
        const bool has_terms = !Shared::kKeepsTerms || launch_.terms != nullptr;
        const int first_tile = has_terms ? launch_.first_tile(step.batch, step.head) : 0;
        const int first_sums = launch_.whole_heads()
                                   ? launch_.first_own_tile() + member * launch_.query_tiles
                                   : first_tile;
        const HeadPlace origin = place_of(p_.queries, step.batch, step.head, 0);
#pragma unroll 1
        for (unsigned left = __ballot_sync(kWholeWarp, planned.has_queries); left;
             left &= left - 1) {
          const int lane = __ffs(left) - 1, tile = tile_at(base + lane);
          step.is = __builtin_bit_cast(
              StepFlags, __shfl_sync(kWholeWarp, __builtin_bit_cast(uint32_t, planned), lane));
          step.is.opens_keys = opens_keys;
          step.sums = first_sums + tile, step.first_query = tile * kQueryTile;
          send_step(step, origin, first_tile + tile);
          // Only now, since that step tells the others to let go of the previous keys.
          if (__builtin_expect(opens_keys, false)) send_keys(step, share), opens_keys = false;
        }
      }
    }
    if (!opens_keys) return;
    send_step({.is = {.opens_keys = true}}, {}, 0);
    send_keys(step, share);
  }

  // A step that can be skipped has no queries.
  __device__ __forceinline__ StepFlags plan(const BackwardStep& step, int tile) const {
    const HeadMasking<T> masking(p_, step.batch, step.head, step.queries, step.keys);
    const Span queries{tile * kQueryTile, (tile + 1) * kQueryTile};
    const Span keys{step.first_key, step.first_key + kKeyTile};
    Span band = masking.keys_of(queries);
    band.begin = band.begin / kKeyTile * kKeyTile;
    const auto sees_any = [&](int begin, int end) {
      while (p_.masking.has_masks() && begin < end &&
             masking.needs(queries, {begin, begin + kKeyTile}) == kSkipTile)
        begin += kKeyTile;
      return begin < end;
    };
    const bool is_in_band = keys.begin >= band.begin && keys.begin < band.end;
    const TileNeeds needs = is_in_band ? masking.needs(queries, keys) : kSkipTile;
    const bool is_ordered = launch_.division == Division::kFixedOrder;

    StepFlags is{};
    if (launch_.whole_heads()) {
      is.first_visit = !sees_any(band.begin, keys.begin);
      is.last_visit = !sees_any(max(keys.end, band.begin), band.end);
    }
    if (needs == kSkipTile) {  // in fixed order, it still counts as a visit
      is.has_queries = is_ordered ? is_in_band : keys.begin == 0 && is.last_visit;
      return is;
    }
    const int present = min(step.keys - keys.begin, kKeyTile);
    const int groups = ceil_div(min(band.end - keys.begin, kKeyTile), kGroupRows);
    is.has_queries = true, is.groups = groups, is.keys = present, is.needs = needs;
    is.narrow = step.queries - queries.begin <= kNarrowStep;
    is.plain = masking.is_plain(queries, keys, needs);
    is.ordinary_groups = is.plain && !is.narrow && !p_.dropout.active() ? present / kGroupRows : 0;
    is.only_adds =
        groups * kGroupRows == kKeyTile && !is.first_visit && !is.last_visit && !is_ordered;
    return is;
  }

  // `origin` is the head's first query, and `tile` the step's among the terms.
  __device__ __forceinline__ void send_step(const BackwardStep& step, HeadPlace origin, int tile) {
    using Tile = typename Traits::QueryTile;
    Shared& shared = shared_storage<Shared>();
    const int stage = step_.stage;
    Barrier& full = shared.steps.full(step_);
    shared.steps.await_empty(step_);
    step_.advance();
    if (!cute::elect_one_sync()) return;
    shared.step[stage] = step;
    if (step.is.groups == 0) return full.arrive();

    origin.row += step.first_query;
    const bool has_terms = !Shared::kKeepsTerms || launch_.terms != nullptr;
    const bool with_out = !has_terms && step.is.first_visit;
    const uint64_t caching = step.is.last_visit ? kEvictFirst : kOrdinaryCaching;
    full.arrive_expecting((with_out ? 3 : 2) * kTileBytes<Tile> +
                          (has_terms ? sizeof(TileTerms) : 0));
    load_tile<Tile>(shared.query[stage], launch_.query, origin, full, caching);
    load_tile<Tile>(shared.grad_out[stage], launch_.grad_out, origin, full, caching);
    if (with_out) load_tile<Tile>(shared.out[stage], launch_.out, origin, full, kEvictFirst);
    if (has_terms) load_object(shared.terms[stage], launch_.terms[tile], full);
  }

  __device__ __forceinline__ void send_keys(const BackwardStep& step, int share) {
    using Tile = typename Traits::KeyTile;
    Shared& shared = shared_storage<Shared>();
    const HeadPlace place = place_of(
        p_.keys, step.batch, launch_.heads_per_key_head.quotient(step.head), step.first_key);
    const auto own = [&](const HeadTensor& tensor) {
      return Sequence(p_.keys, step.batch).matrix<T>(tensor, share, 0).from(step.first_key).data;
    };
    const KeyTarget target{own(launch_.params.grad_key), own(launch_.params.grad_value),
                           step.keys - step.first_key};
    const int stage = keys_.stage;
    Barrier& full = shared.keys.full(keys_);
    shared.keys.await_empty(keys_);
    keys_.advance();
    if (!cute::elect_one_sync()) return;
    shared.key_target[stage] = target;
    full.arrive_expecting(2 * kTileBytes<Tile>);
    load_tile<Tile>(shared.key[stage], launch_.key, place, full, kEvictFirst);
    load_tile<Tile>(shared.value[stage], launch_.value, place, full, kEvictFirst);
  }

  const BackwardLaunch& launch_;
  const AttentionParams& p_;
  typename Shared::KeyRing::Position keys_;
  typename Shared::StepRing::Position step_;
};

}  // namespace tileformer::hopper
