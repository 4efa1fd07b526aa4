// The backward's producer warp, which plans the steps and loads them.
#pragma once

#include "kernels/attention/hopper/backward_storage.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
class BackwardProducer {
  using Shared = BackwardStorage<Traits, T>;

 public:
  __device__ __forceinline__ explicit BackwardProducer(const BackwardLaunch& launch)
      : launch_(launch), p_(launch.params.forward) {}

  __device__ __forceinline__ void run() {
    const WorkOrder& order = launch_.order;
    const int key_heads = p_.heads / p_.heads_per_key_head;
    for (int index = blockIdx.x; index < order.size();) {
      const WorkItem work = order.item(index);
      KeyPlace place{work.head / key_heads, work.head % key_heads, work.tile * kKeyTile};
      const int keys = Sequence(p_.keys, place.batch).length();
      const int end = launch_.whole_heads ? max(keys, 1) : min(keys, place.first_key + 1);
#pragma unroll 1
      for (; place.first_key < end; place.first_key += kKeyTile) send_key_tile(place, keys);
      if (leads()) index = order.index_after(index);
      index = __shfl_sync(kWholeWarp, index, 0);
    }
    send({.is = {.opens_keys = true, .ends_block = true}});
  }

 private:
  struct KeyPlace {
    int batch, key_head, first_key;
  };

  __device__ __forceinline__ static bool leads() { return threadIdx.x % kWarpSize == 0; }

  // Every tile of keys gets a step, and with whole heads every tile of queries does, even if it is
  // an empty one: their gradients must be written.
  __device__ __forceinline__ void send_key_tile(const KeyPlace& place, int keys) {
    BackwardStep step{.is = {.opens_keys = true},
                      .batch = place.batch,
                      .first_key = place.first_key,
                      .queries = Sequence(p_.queries, place.batch).length(),
                      .keys = keys};
    step.is.keys = min(keys - place.first_key, kKeyTile);
    // A whole head's queries are swept back and forth, so that each sweep starts on what is in L2.
    const bool backwards = launch_.whole_heads && place.first_key / kKeyTile % 2 == 1;
    const int end = ceil_div(step.queries, kQueryTile);
#pragma unroll 1
    for (int member = 0; member < p_.heads_per_key_head; ++member) {
      step.head = place.key_head * p_.heads_per_key_head + member;
      const HeadMasking masking(p_, step.batch, step.head, step.queries, keys);
      const int begin = step.first_key == 0 ? 0 : masking.first_query(step.first_key) / kQueryTile;
#pragma unroll 1
      for (int count = 0; count < end - begin; ++count) {
        const int tile = backwards ? end - 1 - count : begin + count;
        step.first_query = tile * kQueryTile;
        step.own_tile = member * launch_.query_tiles + tile;
        if (!plan(step, masking)) continue;
        send(step);
        step.is.opens_keys = false;
      }
    }
    if (!step.is.opens_keys) return;
    step.is = {.opens_keys = true};
    send(step);
  }

  // Fills in the step's needs and flags; false if it can be skipped.
  __device__ __forceinline__ bool plan(BackwardStep& step, const HeadMasking& masking) const {
    const Span queries{step.first_query, step.first_query + kQueryTile};
    const int end_key = masking.end_key(queries.end);
    bool earlier = step.first_key > 0;
    bool later = step.first_key + kKeyTile < end_key;
    step.needs = step.first_key < end_key ? 0 : kSkipTile;
    if (p_.masking.has_masks()) {  // the lanes look at one tile of keys each
      const int end = launch_.whole_heads ? end_key : min(end_key, step.first_key + 1);
      earlier = later = false;
#pragma unroll 1
      for (int base = launch_.whole_heads ? 0 : step.first_key; base < end;
           base += kWarpSize * kKeyTile) {
        const int key = base + threadIdx.x % kWarpSize * kKeyTile;
        const TileNeeds needs =
            key < end ? masking.needs(queries, {key, key + kKeyTile}) : kSkipTile;
        earlier |= __any_sync(kWholeWarp, needs != kSkipTile && key < step.first_key);
        later |= __any_sync(kWholeWarp, needs != kSkipTile && key > step.first_key);
        const unsigned owner = static_cast<unsigned>(step.first_key - base) / kKeyTile;
        if (owner < kWarpSize) step.needs = __shfl_sync(kWholeWarp, needs, owner);
      }
    }
    step.is.first_visit = !earlier;
    step.is.last_visit = !later;
    step.is.narrow = step.queries - step.first_query <= kNarrowStep;
    step.is.plain = step.first_key + kKeyTile <= masking.end_of_plain_keys(step.first_query);
    step.is.groups = step.needs == kSkipTile ? 0 : end_key - step.first_key > kGroupRows ? 2 : 1;
    return step.is.groups > 0 || (launch_.whole_heads && step.first_key == 0 && !later);
  }

  // The step goes out before its keys, since it tells the others to let go of the previous keys.
  __device__ __forceinline__ void send(const BackwardStep& step) {
    if (leads()) {
      send_queries(step);
      if (step.is.opens_keys && !step.is.ends_block) send_keys(step);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void send_queries(const BackwardStep& step) {
    using Tile = typename Traits::QueryTile;
    Shared& shared = shared_storage<Shared>();
    const int stage = step_.stage;
    Barrier& full = shared.steps.full(step_);
    shared.steps.await_empty(step_);
    step_.advance();
    shared.step[stage] = step;
    if (step.is.groups == 0) return full.arrive();

    const HeadPlace place = place_of(p_.queries, step.batch, step.head, step.first_query);
    const bool with_out = launch_.terms == nullptr && step.is.first_visit;
    const uint64_t caching =
        launch_.whole_heads && step.is.last_visit ? kEvictFirst : kOrdinaryCaching;
    full.arrive_expecting((with_out ? 3 : 2) * kTileBytes<Tile> +
                          (launch_.terms ? sizeof(TileTerms) : 0));
    load_tile<Tile>(shared.query[stage], launch_.query, place, full, caching);
    load_tile<Tile>(shared.grad_out[stage], launch_.grad_out, place, full, caching);
    if constexpr (Shared::kKeepsTerms) {
      if (with_out) load_tile<Tile>(shared.out[stage], launch_.out, place, full, kEvictFirst);
    }
    if (launch_.terms == nullptr) return;
    const int64_t head = step.batch * p_.heads + step.head;
    load_object(shared.terms[stage],
                launch_.terms[head * launch_.query_tiles + step.first_query / kQueryTile], full);
  }

  __device__ __forceinline__ void send_keys(const BackwardStep& step) {
    using Tile = typename Traits::KeyTile;
    Shared& shared = shared_storage<Shared>();
    const int key_head = step.head / p_.heads_per_key_head;
    const Sequence keys(p_.keys, step.batch);
    const HeadPlace place = place_of(p_.keys, step.batch, key_head, step.first_key);
    const auto own = [&](const HeadTensor& tensor) {
      return keys.matrix<T>(tensor, key_head, 0).from(step.first_key).data;
    };
    Barrier& full = shared.keys.full(keys_);
    shared.keys.await_empty(keys_);
    shared.key_target[keys_.stage] = {own(launch_.params.grad_key), own(launch_.params.grad_value),
                                      step.keys - step.first_key};
    full.arrive_expecting(2 * kTileBytes<Tile>);
    load_tile<Tile>(shared.key[keys_.stage], launch_.key, place, full, kEvictFirst);
    load_tile<Tile>(shared.value[keys_.stage], launch_.value, place, full, kEvictFirst);
    keys_.advance();
  }

  const BackwardLaunch& launch_;
  const AttentionParams& p_;
  typename Shared::KeyRing::Position keys_;
  typename Shared::StepRing::Position step_;
};

}  // namespace tileformer::hopper
