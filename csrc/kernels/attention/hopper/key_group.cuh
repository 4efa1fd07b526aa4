// A warpgroup of the backward that owns 64 keys. It works on the transposed scores, so that they
// are operand A of both its results:
//
//   grad_value += (D * P)^T @ grad_out
//   grad_key   += grad_scores^T @ query
#pragma once

#include "common/fragment_store.cuh"
#include "common/hopper/group_mma.cuh"
#include "kernels/attention/hopper/backward_storage.cuh"
#include "kernels/attention/online_softmax.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
class KeyGroup {
  using Shared = BackwardStorage<Traits, T>;
  using KeyTile = typename Traits::KeyTile;
  using QueryTile = typename Traits::QueryTile;
  using Gradient = GroupResult<Traits::kSize>;
  static constexpr bool kHoldsBoth = Traits::kShape.holds_both_products;

 public:
  __device__ __forceinline__ KeyGroup(const BackwardLaunch& launch, int warp)
      : launch_(launch), p_(launch.params.forward), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Shared& shared = shared_storage<Shared>();
    StepFlags is = await_step(step_);
    while (!is.ends_block) {
      Gradient grad_key, grad_value;
      shared.keys.await_full(keys_);
      do {
        if (__builtin_expect(warp_ / kGroupWarps >= is.groups, false)) {
          is = pass();
        } else if (__builtin_expect(is.narrow, false)) {
          is = accumulate<kNarrowStep>(is, grad_key, grad_value);
        } else {
          is = accumulate<kQueryTile>(is, grad_key, grad_value);
        }
        shared.steps.release(step_);
      } while (!is.opens_keys);

      const KeyTarget target = shared.key_target[keys_.stage];
      shared.keys.release(keys_);
      const auto own = [&](void* tile, const HeadTensor& tensor, int columns) {
        return GlobalMatrix<T>{static_cast<T*>(tile), tensor.row_stride, target.rows, columns}.from(
            warp_row());
      };
      store_fragments(grad_value, p_.dropout.scale,
                      own(target.grad_value, launch_.params.grad_value, p_.value_size));
      store_fragments(grad_key, p_.scale,
                      own(target.grad_key, launch_.params.grad_key, p_.head_size));
    }
  }

 private:
  using StepPosition = typename Shared::StepRing::Position;

  // Two values for each of a lane's columns. With registers to spare they are read ahead, under a
  // product; otherwise when they are used.
  template <int kQueries>
  class ColumnTerms {
   public:
    __device__ __forceinline__ explicit ColumnTerms(const void* array)
        : own_(static_cast<const float4*>(array) + lane_index() % kQuadSize) {
#pragma unroll
      for (int pair = 0; kHoldsBoth && pair < kQueries / kChunk; ++pair) {
        ahead_[pair] = own_[pair * kQuadSize];
      }
    }

    __device__ __forceinline__ float2 operator[](int j) const {
      const float4 two = kHoldsBoth ? ahead_[j / 2] : own_[j / 2 * kQuadSize];
      return j % 2 == 0 ? float2{two.x, two.y} : float2{two.z, two.w};
    }

   private:
    const float4* own_;
    float4 ahead_[kQueries / kChunk];
  };

  __device__ __forceinline__ int warp_row() const { return warp_ * kWarpRows; }

  __device__ __forceinline__ StepFlags await_step(StepPosition at) const {
    Shared& shared = shared_storage<Shared>();
    (launch_.needs_helpers() ? shared.prepared[at.stage] : shared.steps.full(at)).wait(at.lap);
    return shared.step[at.stage].is;
  }

  // Passes this warp's rows of the scores' gradient to the query group, and looks at the next step.
  __device__ __forceinline__ StepFlags hand_over() {
    fence_for_async_proxy();
    shared_storage<Shared>().scores.full(scores_).arrive();
    scores_.advance();
    StepPosition next = step_;
    next.advance();
    return await_step(next);
  }

  __device__ __forceinline__ StepFlags pass() {
    shared_storage<Shared>().scores.await_empty(scores_);
    return hand_over();
  }

  // Returns the next step's flags.
  template <int kQueries>
  __device__ __forceinline__ StepFlags accumulate(StepFlags is, Gradient& grad_key,
                                                  Gradient& grad_value) {
    Shared& shared = shared_storage<Shared>();
    const int group_row = warp_ / kGroupWarps * kGroupRows;
    const T* sQ = shared.query[step_.stage];
    const T* sGradOut = shared.grad_out[step_.stage];
    GroupResult<kQueries> scores(Unwritten{}), grads(Unwritten{});
    RegisterOperand<T, kQueries> probs, grad_scores;
    const auto start_grads = [&] {
      start_product<Traits::kSize>(grads, ByRows<T, KeyTile>(shared.value[keys_.stage], group_row),
                                   ByRows<T, QueryTile>(sGradOut));
    };

    start_product<Traits::kSize>(scores, ByRows<T, KeyTile>(shared.key[keys_.stage], group_row),
                                 ByRows<T, QueryTile>(sQ));
    const ColumnTerms<kQueries> statistics(shared.terms[step_.stage].statistics);
    if constexpr (kHoldsBoth) start_grads();
    shared.scores.await_empty(scores_);
    await_products<kHoldsBoth ? 1 : 0>(scores);
    mask(is, scores);
    const float unit = HeadMasking::score_unit(p_);
    scores.for_each([&](int, int j, float& score) {
      score = probability(score, {statistics[j].x, statistics[j].y}, unit);
    });
    const ColumnTerms<kQueries> gradient_terms(shared.terms[step_.stage].gradient);
    if constexpr (!kHoldsBoth) {
      probs.round_from(scores);
      pin(probs);
      start_grads();
    }
    await_products(grads);
    if (p_.dropout.active()) {
      differentiate_softmax<true>(scores, grads, gradient_terms, probs, grad_scores);
    } else {
      differentiate_softmax<false>(scores, grads, gradient_terms, probs, grad_scores);
    }

    start_adding(grad_value, probs, ByColumns<T, QueryTile>(sGradOut));
    grad_scores.template store<typename Traits::ScoreTile>(shared.grad_scores[scores_.stage],
                                                           {warp_row(), 0});
    start_adding(grad_key, grad_scores, ByColumns<T, QueryTile>(sQ));
    const StepFlags next = hand_over();
    await_products(grad_value, grad_key, probs, grad_scores);
    return next;
  }

  template <class Scores>
  __device__ __forceinline__ void mask(StepFlags is, Scores& scores) const {
    if (__builtin_expect(!is.plain, false)) {
      const BackwardStep& at = shared_storage<Shared>().step[step_.stage];
      HeadMasking(p_, at.batch, at.head, at.queries, at.keys)
          .apply<true>(scores, at.first_key + warp_row(), at.first_query, at.needs);
    } else if (warp_row() + kWarpRows > is.keys) {
      scores.for_each([&](int i, int, float& score) {
        if (warp_row() + fragment_row(lane_index(), i) >= is.keys) score = -INFINITY;
      });
    }
  }

  // The probabilities come in `unrounded` if there was room for them, and otherwise in `probs`.
  // They leave in `probs`, dropped but without dropout's scale.
  template <bool kDropout, int kQueries, class Operand>
  __device__ __forceinline__ void differentiate_softmax(const GroupResult<kQueries>& unrounded,
                                                        const GroupResult<kQueries>& grads,
                                                        const ColumnTerms<kQueries>& terms,
                                                        Operand& probs,
                                                        Operand& grad_scores) const {
    const auto& keep_bits = shared_storage<Shared>().keep_bits[step_.stage];
    probs.for_each_word([&](int i, int pair, uint32_t& word) {
      float prob[2], grad[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int j = 2 * pair + half;
        const bool kept = !kDropout || keep_bits.keeps_transposed(warp_row(), lane_index(), i, j);
        prob[half] = kHoldsBoth ? unrounded.at[i][j] : unpack_pair<T>(word, half);
        grad[half] = prob[half] * ((kept ? grads.at[i][j] : 0.f) * terms[j].y - terms[j].x);
        if (!kept) prob[half] = 0.f;
      }
      if (kHoldsBoth || kDropout) word = pack_pair<T>(prob[0], prob[1]);
      grad_scores.word(i, pair) = pack_pair<T>(grad[0], grad[1]);
    });
  }

  const BackwardLaunch& launch_;
  const AttentionParams& p_;
  int warp_;
  typename Shared::KeyRing::Position keys_;
  StepPosition step_;
  typename Shared::ScoreRing::Position scores_;
};

}  // namespace tileformer::hopper
