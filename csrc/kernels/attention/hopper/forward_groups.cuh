// A warpgroup of the forward, at either pace. It takes 64 queries through scores, online softmax
// and the product with the values.
#pragma once

#include "common/fragment_store.cuh"
#include "kernels/attention/hopper/forward_storage.cuh"
#include "kernels/attention/hopper/quad_dropout.cuh"
#include "kernels/attention/online_softmax.cuh"

namespace tileformer::hopper {

// What both paces share.
template <class Traits, class T>
struct ForwardGroup {
  using Shared = ForwardStorage<Traits, T>;
  using Scores = GroupResult<Traits::kKeyTile>;
  using Out = GroupResult<Traits::kSize>;
  using Softmax = OnlineSoftmax<Scores::kLaneRows>;
  using Factors = RowFactors<Scores::kLaneRows>;

  const AttentionParams& p;
  int warp;
  typename Shared::QueryRing::Position query;
  typename Shared::ItemPosition item_at;
  typename Shared::KeyRing::Position key;
  typename Shared::ValueRing::Position value;

  __device__ __forceinline__ static Shared& shared() { return shared_storage<Shared>(); }

  // Read from shared memory when needed, which leaves the registers to the products.
  __device__ __forceinline__ const ForwardItem& item() const {
    return shared().items[item_at.stage];
  }

  __device__ __forceinline__ HeadMasking<T> masking() const {
    return {p, item().batch, item().head, item().queries, item().keys};
  }

  __device__ __forceinline__ void start_scores(Scores& scores, int unit) const {
    start_product<Traits::kSize>(
        scores, ByRows<T, typename Traits::QueryTile>(shared().query[query.stage][unit]),
        ByRows<T, typename Traits::KeyTile>(shared().key[key.stage]));
  }

  template <class Probs>
  __device__ __forceinline__ void start_values(Out& out, Probs& probs) const {
    start_adding(out, probs, ByColumns<T, typename Traits::KeyTile>(shared().value[value.stage]));
  }

  __device__ __forceinline__ void release_keys(bool and_queries) {
    shared().keys.release(key);
    if (and_queries) shared().queries.release(query);
  }

  // Returns what normalises the output.
  __device__ __forceinline__ Factors write_statistics(const ForwardItem& of, int warp_query,
                                                      const Softmax& softmax) const {
    return softmax.finish(p.dropout.scale, [&](int i, SoftmaxStatistics statistics) {
      const int row = warp_query + fragment_row(lane_index(), i);
      if (p.statistics && lane_index() % kQuadSize == 0 && row < of.queries) {
        of.statistics[row] = statistics;
      }
    });
  }

  __device__ __forceinline__ void write_out(const ForwardItem& of, int warp_query,
                                            const Factors& inverse, Out& out) const {
    inverse.multiply(out);
    const GlobalMatrix<T> gOut{static_cast<T*>(of.out), p.out.row_stride, of.queries, p.value_size};
    store_fragments(out, 1.f, gOut.from(warp_query));
  }
};

// The groups are not held in step, and each works only on the queries and keys that exist.
template <class Traits, class T>
class FreeGroup {
  using Group = ForwardGroup<Traits, T>;
  using Scores = typename Group::Scores;
  using Out = typename Group::Out;
  using Softmax = typename Group::Softmax;
  using Dropping = QuadDropout<Traits::kKeyTile>;

 public:
  __device__ __forceinline__ FreeGroup(const AttentionParams& p, int warp) : own_{p, warp} {}

  __device__ __forceinline__ void run() {
    for (;; own_.item_at.advance()) {
      Group::shared().queries.await_full(own_.query);
      if (own_.item().units == 0) return;
      const int turn = own_.warp / kGroupWarps - own_.item().first_group;
      const int unit = turn < 0 ? turn + Traits::kGroups : turn;
      unit < own_.item().units ? attend(unit) : pass();
    }
  }

 private:
  __device__ __forceinline__ void pass() {
    auto& shared = Group::shared();
    for (bool last = false; !last;) {
      shared.keys.await_full(own_.key);
      last = shared.steps[own_.key.stage].last;
      own_.release_keys(last);
      shared.values.await_full(own_.value);
      shared.values.release(own_.value);
    }
  }

  __device__ __forceinline__ void attend(int unit) {
    auto& shared = Group::shared();
    const AttentionParams& p = own_.p;
    const auto first_query = [&] { return own_.item().first_query + unit * kGroupRows; };
    const auto warp_query = [&] { return first_query() + own_.warp % kGroupWarps * kWarpRows; };
    Out out;
    Softmax softmax(p.score_unit, own_.item().sink);

    for (bool last = false; !last;) {
      Scores scores(Unwritten{});
      shared.keys.await_full(own_.key);
      own_.start_scores(scores, unit);
      // Shared memory answers slowly while the tensor cores read it, so this goes under the
      // product.
      const ForwardStep step = shared.steps[own_.key.stage];
      const int end_key = own_.masking().end_key(first_query() + kGroupRows);
      const int width = step.needs == kSkipTile ? 0 : end_key - step.first_key;
      Dropping dropout;
      if (p.dropout.active()) {
        dropout.draw(p.dropout, shared.dropout_key, own_.item().first_row + warp_query(),
                     step.first_key);
      }
      await_products(scores);
      own_.release_keys(last = step.last);

      if (__builtin_expect(!step.plain && width > 0, false)) {
        own_.masking().template apply<false, (Traits::kSize > 96)>(scores, warp_query(),
                                                                   step.first_key, step.needs);
      }
      if (__builtin_expect(width > 96, true)) {
        absorb<128>(scores, width, softmax, dropout, out);
      } else if (width > 64) {
        absorb<96>(scores, width, softmax, dropout, out);
      } else if (width > 32) {
        absorb<64>(scores, width, softmax, dropout, out);
      } else if (width > 0) {
        absorb<32>(scores, width, softmax, dropout, out);
      } else {
        shared.values.await_full(own_.value);
      }
      shared.values.release(own_.value);
      if (Traits::kShape.has_runs && step.run > 0) run_plainly(step.run, unit, softmax, out);
    }
    const ForwardItem item = own_.item();
    const int query = warp_query();
    own_.write_out(item, query, own_.write_statistics(item, query, softmax), out);
  }

  // Only the first `width` keys can be visible. Those from kWidth on cost nothing from here on.
  template <int kWidth>
  __device__ __forceinline__ void absorb(Scores& scores, int width, Softmax& softmax,
                                         const Dropping& dropout, Out& out) {
    if (width < kWidth) {
      const int room = width - fragment_column(lane_index(), 0);
      scores.for_each([&](int, int j, float& score) {
        const int column = fragment_column(0, j);
        if (column >= kWidth - 32 && column < kWidth && column >= room) score = -INFINITY;
      });
    }
    RegisterOperand<T, kWidth> probs;
    weigh(scores, softmax, out, probs);
    if (own_.p.dropout.active()) dropout.apply(probs);
    Group::shared().values.await_full(own_.value);
    own_.start_values(out, probs);
    await_products(out, probs);
  }

  template <int kWidth>
  __device__ __forceinline__ static void weigh(Scores& scores, Softmax& softmax, Out& out,
                                               RegisterOperand<T, kWidth>& probs) {
    softmax.template follow<kWidth>(scores, [&](const auto& factors) { factors.multiply(out); });
    softmax.template exponentiate<kWidth>(scores);
    softmax.settle();
    probs.round_from(scores);
  }

  // Most of a long sequence's steps. A warp runs one instruction after another, so the branches
  // that these do without would cost a fifth of the time.
  __device__ __forceinline__ void run_plainly(int count, int unit, Softmax& softmax, Out& out) {
    auto& shared = Group::shared();
    Scores scores(Unwritten{});
    RegisterOperand<T, Traits::kKeyTile> probs;
    shared.keys.await_full(own_.key);
    own_.start_scores(scores, unit);
    await_products(scores);
#pragma unroll 1
    for (;;) {
      shared.keys.release(own_.key);
      const EarlyWait values = shared.values.ask_full(own_.value);
      const EarlyWait keys = shared.keys.ask_full(own_.key);
      weigh(scores, softmax, out, probs);
      values.finish();
      keys.finish();
      if (--count == 0) break;
      own_.start_values(out, probs);
      own_.start_scores(scores, unit);
      await_products(out, probs, scores);
      shared.values.release(own_.value);
    }
    own_.start_values(out, probs);
    await_products(out, probs);
    shared.values.release(own_.value);
  }

  Group own_;
};

// In its turn, a group starts this step's scores and the previous step's product with the values.
// The steps of all items form one stream, so an item's output leaves during the next one's first
// step. Before the first step and after the last, one of the two products runs on nothing.
template <class Traits, class T>
class GroupInTurns {
  using Group = ForwardGroup<Traits, T>;
  using Softmax = typename Group::Softmax;
  static constexpr int kKeyTile = Traits::kKeyTile;

 public:
  __device__ __forceinline__ GroupInTurns(const AttentionParams& p, int warp) : own_{p, warp} {}

  __device__ __forceinline__ void run() {
    auto& shared = Group::shared();
    const AttentionParams& p = own_.p;
    const Turns<Traits::kGroups> turns(own_.warp / kGroupWarps);
    typename Group::Out out;
    RegisterOperand<T, kKeyTile> probs{};
    Softmax softmax(p.score_unit, -INFINITY);
    int previous_item = -1;

    for (bool opens_item = true;;) {
      typename Group::Scores scores(Unwritten{});
      if (opens_item) shared.queries.await_full(own_.query);
      shared.keys.await_full(own_.key);
      shared.values.await_full(own_.value);
      const ForwardStep step = shared.steps[own_.key.stage];
      turns.take();
      own_.start_scores(scores, own_.warp / kGroupWarps);
      own_.start_values(out, probs);
      turns.pass();

      typename Group::Factors inverse;
      bool ends_block = false;
      if (__builtin_expect(opens_item, false)) {
        if (previous_item >= 0) {
          const ForwardItem& previous = shared.items[previous_item];
          inverse = own_.write_statistics(previous, warp_query(previous), softmax);
        }
        softmax = Softmax(p.score_unit, own_.item().sink);
        ends_block = own_.item().units == 0;
      }
      await_products<1>(scores);
      own_.release_keys(step.last);
      if (__builtin_expect(!step.plain && !ends_block, false)) mask(scores, step);
      // An item's first factors would meet the previous item's output.
      follow_and_release_values(scores, softmax, probs, out, !opens_item);
      weigh(scores, softmax, probs);
      if (__builtin_expect(opens_item, false)) {
        if (previous_item >= 0) {
          const ForwardItem previous = shared.items[previous_item];
          own_.write_out(previous, warp_query(previous), inverse, out);
        }
        if (ends_block) return turns.finish();
        out = {};
      }
      if (p.dropout.active()) {
        QuadDropout<kKeyTile> dropout;
        dropout.draw(p.dropout, shared.dropout_key, own_.item().first_row + warp_query(own_.item()),
                     step.first_key);
        dropout.apply(probs);
      }
      if ((opens_item = step.last)) {
        previous_item = own_.item_at.stage;
        own_.item_at.advance();
      }
      if (Traits::kShape.has_runs && step.run > 0)
        run_plainly(step.run, turns, softmax, probs, out);
    }
  }

 private:
  using Probs = RegisterOperand<T, kKeyTile>;

  // The largest scores are found while the product with the values runs. Each warp decides for
  // itself whether to shrink, but all four must wait for that product at one instruction.
  __device__ __forceinline__ void follow_and_release_values(typename Group::Scores& scores,
                                                            Softmax& softmax, Probs& probs,
                                                            typename Group::Out& out,
                                                            bool may_shrink) {
    typename Group::Factors factors{};
    bool shrinks = false;
    softmax.template follow<kKeyTile>(scores, [&](const auto& found) {
      factors = found;
      shrinks = may_shrink;
    });
    await_products(out, probs);
    Group::shared().values.release(own_.value);
    if (__builtin_expect(shrinks, false)) factors.multiply(out);
  }

  __device__ __forceinline__ static void weigh(typename Group::Scores& scores, Softmax& softmax,
                                               Probs& probs) {
    softmax.template exponentiate<kKeyTile>(scores);
    softmax.settle();
    probs.round_from(scores);
  }

  __device__ __forceinline__ void run_plainly(int count, const Turns<Traits::kGroups>& turns,
                                              Softmax& softmax, Probs& probs,
                                              typename Group::Out& out) {
    auto& shared = Group::shared();
    shared.keys.await_full(own_.key);
    shared.values.await_full(own_.value);
#pragma unroll 1
    for (; count > 0; --count) {
      typename Group::Scores scores(Unwritten{});
      turns.take();
      own_.start_scores(scores, own_.warp / kGroupWarps);
      own_.start_values(out, probs);
      turns.pass();
      await_products<1>(scores);
      shared.keys.release(own_.key);
      follow_and_release_values(scores, softmax, probs, out, true);
      const EarlyWait keys = shared.keys.ask_full(own_.key);
      const EarlyWait values = shared.values.ask_full(own_.value);
      weigh(scores, softmax, probs);
      pin(probs);
      keys.finish();
      values.finish();
    }
  }

  __device__ __forceinline__ int warp_query(const ForwardItem& item) const {
    return item.first_query + own_.warp * kWarpRows;
  }

  __device__ __forceinline__ void mask(typename Group::Scores& scores,
                                       const ForwardStep& step) const {
    // A step to skip is taken to lie past the keys' end.
    const bool skips = step.needs == kSkipTile;
    own_.masking().template apply<false>(scores, warp_query(own_.item()),
                                         skips ? own_.item().keys : step.first_key,
                                         skips ? 0 : step.needs);
  }

  Group own_;
};

}  // namespace tileformer::hopper
