// What the backward's two warpgroups on the keys' side share. They work on the transposed scores,
// so that those are operand A of both results:
//
//   grad_value += (D * P)^T @ grad_out
//   grad_key   += grad_scores^T @ query
#pragma once

#include "common/fragment_store.cuh"
#include "common/hopper/group_mma.cuh"
#include "kernels/attention/hopper/backward_storage.cuh"

namespace tileformer::hopper {

// A lane's floats of a ByColumn. The first kAhead are read at once, which can be under a product:
// shared memory answers slowly while the tensor cores read it. The rest are read when used.
template <int kAhead>
class LaneTerms {
 public:
  __device__ __forceinline__ explicit LaneTerms(const ByColumn& terms) : terms_(&terms) {
#pragma unroll
    for (int index = 0; index < kAhead / 4; ++index) ahead_[index] = terms.four(index);
  }

  __device__ __forceinline__ float operator[](int j) const {
    const float4 four = j < kAhead ? ahead_[j / 4] : terms_->four(j / 4);
    return j % 4 == 0 ? four.x : j % 4 == 1 ? four.y : j % 4 == 2 ? four.z : four.w;
  }

 private:
  const ByColumn* terms_;
  float4 ahead_[kAhead / 4 + 1];
};

template <class Traits, class T>
struct KeyRole {
  using Shared = BackwardStorage<Traits, T>;
  using StepPosition = typename Shared::StepRing::Position;
  using KeyTile = typename Traits::KeyTile;
  using QueryTile = typename Traits::QueryTile;
  using Gradient = GroupResult<Traits::kSize>;
  static constexpr bool kInHalves = Traits::kSize > 192;
  template <int kQueries>
  using Terms = LaneTerms<std::min(Traits::kShape.terms_ahead, kQueries / 4)>;

  const BackwardLaunch& launch;
  int warp_row;  // in the tile of keys
  typename Shared::KeyRing::Position keys;
  StepPosition step;
  typename Shared::ScoreRing::Position scores;

  __device__ __forceinline__ static Shared& shared() { return shared_storage<Shared>(); }
  __device__ __forceinline__ const AttentionParams& p() const { return launch.params.forward; }
  __device__ __forceinline__ const TileTerms& terms() const { return shared().terms[step.stage]; }
  __device__ __forceinline__ int group_row() const { return warp_row / kGroupRows * kGroupRows; }

  __device__ __forceinline__ bool is_capped() const {
    return __builtin_expect(p().softcap != 0.f, false);
  }

  __device__ __forceinline__ Barrier& ready(StepPosition at) const {
    return launch.needs_helpers() ? shared().prepared[at.stage] : shared().steps.full(at);
  }

  __device__ __forceinline__ StepFlags await_step(StepPosition at) const {
    ready(at).wait(at.lap);
    return shared().step[at.stage].is;
  }

  template <int kQueries>
  __device__ __forceinline__ void start_scores(GroupResult<kQueries>& result, int stage) const {
    start_product<Traits::kSize>(result, ByRows<T, KeyTile>(shared().key[keys.stage], group_row()),
                                 ByRows<T, QueryTile>(shared().query[stage]));
  }

  // Of the dropped probabilities.
  template <int kQueries>
  __device__ __forceinline__ void start_grads(GroupResult<kQueries>& result) const {
    start_product<Traits::kSize>(result,
                                 ByRows<T, KeyTile>(shared().value[keys.stage], group_row()),
                                 ByRows<T, QueryTile>(shared().grad_out[step.stage]));
  }

  template <class Operand>
  __device__ __forceinline__ void start_values(Gradient& grad_value, Operand& probs) const {
    start_adding<kInHalves>(grad_value, probs,
                            ByColumns<T, QueryTile>(shared().grad_out[step.stage]));
  }

  template <class Operand>
  __device__ __forceinline__ void start_keys(Gradient& grad_key, Operand& grad_scores,
                                             int stage) const {
    start_adding<kInHalves>(grad_key, grad_scores, ByColumns<T, QueryTile>(shared().query[stage]));
  }

  // Leaves the scores as the forward saw them.
  template <class Scores>
  __device__ __forceinline__ void mask(StepFlags is, Scores& result) const {
    if (__builtin_expect(!is.plain, false)) {
      const BackwardStep& at = shared().step[step.stage];
      HeadMasking<T>(p(), at.batch, at.head, at.queries, at.keys)
          .template apply<true, (Traits::kSize > 96)>(result, at.first_key + warp_row,
                                                      at.first_query, is.needs);
    } else if (warp_row + kWarpRows > is.keys) {
      result.for_each([&](int i, int, float& score) {
        if (warp_row + fragment_row(lane_index(), i) >= is.keys) score = -INFINITY;
      });
    }
  }

  template <class Scores, class Offsets>
  __device__ __forceinline__ void exponentiate(Scores& result, bool are_plain,
                                               const Offsets& offsets) const {
    if (__builtin_expect(!are_plain, false)) {
      const LaneTerms<0> references(terms().far_reference);
      result.by_columns([&](int, int j, float& score) { score -= references[j]; });
    }
    const float unit = p().score_unit;
    result.by_columns(
        [&](int, int j, float& score) { score = fast_exp2(fmaf(score, unit, offsets[j])); });
  }

  // Takes capped scores to probabilities, dropped but without dropout's scale, in `probs`. Leaves
  // in their place the factors of the scores' gradient, which have the cap's slope and no dropout.
  template <int kQueries>
  __device__ __forceinline__ void weigh_capped(GroupResult<kQueries>& result,
                                               RegisterOperand<T, kQueries>& probs) const {
    const LaneTerms<0> references(terms().far_reference), offsets(terms().offset);
    const CapSlope slope(p());
    probs.for_each_word([&](int i, int pair, uint32_t& word) {
      float kept[2];
#pragma unroll
      for (int j = 2 * pair; j < 2 * pair + 2; ++j) {
        float& score = result.at[i][j];
        const float prob = fast_exp2(fmaf(score - references[j], kLog2E, offsets[j]));
        kept[j % 2] = keeps(i, j) | !p().dropout.active() ? prob : 0.f;
        score = prob * slope(score);
      }
      word = pack_pair<T>(kept[0], kept[1]);
    });
  }

  template <class Grads>
  __device__ __forceinline__ void spread(Grads& grads, bool are_plain) const {
    if (__builtin_expect(are_plain, true)) return;
    const LaneTerms<0> spreads(terms().spread);
    grads.by_columns([&](int, int j, float& grad) { grad *= spreads[j]; });
  }

  // Takes the dropped probabilities' gradient to what the factors multiply.
  template <class Grads, class Expected>
  __device__ __forceinline__ void take_excess(Grads& grads, const Expected& expected) const {
    if (p().dropout.active()) {
      grads.by_columns(
          [&](int i, int j, float& grad) { grad *= keeps(i, j) ? p().dropout.scale : 0.f; });
    }
    grads.by_columns([&](int, int j, float& grad) { grad -= expected[j]; });
  }

  template <int kQueries>
  __device__ __forceinline__ static void multiply(RegisterOperand<T, kQueries>& factors,
                                                  const GroupResult<kQueries>& excess) {
    factors.for_each_word([&](int i, int pair, uint32_t& word) {
      word = pack_pair<T>(unpack_pair<T>(word, false) * excess.at[i][2 * pair],
                          unpack_pair<T>(word, true) * excess.at[i][2 * pair + 1]);
    });
  }

  __device__ __forceinline__ bool keeps(int i, int j) const {
    return shared().keep_bits[step.stage].keeps_transposed(warp_row, lane_index(), i, j);
  }

  template <class Operand>
  __device__ __forceinline__ void store_scores(Operand& operand) const {
    operand.template store<typename Traits::ScoreTile>(shared().grad_scores[scores.stage],
                                                       {warp_row, 0});
  }

  // In the place where the scores' gradient will go.
  template <int kQueries>
  __device__ __forceinline__ void store_factors(const GroupResult<kQueries>& factors) const {
    RegisterOperand<T, kQueries> rounded;
    rounded.round_from(factors);
    store_scores(rounded);
  }

  template <class Operand>
  __device__ __forceinline__ void load_factors(Operand& factors) const {
    factors.template load<typename Traits::ScoreTile>(shared().grad_scores[scores.stage],
                                                      {warp_row, 0});
  }

  // Passes this warp's rows of the scores' gradient to the query group.
  __device__ __forceinline__ void hand_over() {
    shared().scores.full(scores).arrive();
    scores.advance();
  }

  __device__ __forceinline__ KeyTarget release_keys() {
    const KeyTarget target = shared().key_target[keys.stage];
    shared().keys.release(keys);
    return target;
  }

  __device__ __forceinline__ void write_values(const KeyTarget& to, const Gradient& grad) const {
    const GlobalMatrix<T> tile{static_cast<T*>(to.grad_value), launch.params.grad_value.row_stride,
                               to.rows, p().value_size};
    store_fragments(grad, p().dropout.scale, tile.from(warp_row));
  }

  __device__ __forceinline__ void write_keys(const KeyTarget& to, const Gradient& grad) const {
    const GlobalMatrix<T> tile{static_cast<T*>(to.grad_key), launch.params.grad_key.row_stride,
                               to.rows, p().head_size};
    store_fragments(grad, p().scale, tile.from(warp_row));
  }
};

}  // namespace tileformer::hopper
