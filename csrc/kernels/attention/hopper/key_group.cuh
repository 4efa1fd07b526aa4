// A warpgroup of the backward that owns 64 keys, and both of their gradients.
#pragma once

#include "kernels/attention/hopper/key_role.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
class KeyGroup {
  using Role = KeyRole<Traits, T>;
  using Gradient = typename Role::Gradient;

 public:
  __device__ __forceinline__ KeyGroup(const BackwardLaunch& launch, int warp)
      : own_{launch, warp * kWarpRows} {}

  __device__ __forceinline__ void run() {
    StepFlags is = own_.await_step(own_.step);
    while (!is.ends_block) {
      Gradient grad_key, grad_value;
      Role::shared().keys.await_full(own_.keys);
      do {
        if (Traits::kHasRuns && is_ordinary(is) && own_.terms().are_plain()) {
          is = kIsCramped ? run_in_pairs(grad_key, grad_value) : run_at_once(grad_key, grad_value);
        } else if (__builtin_expect(own_.group_row() >= is.groups * kGroupRows, false)) {
          is = pass();
        } else if (__builtin_expect(is.narrow, false)) {
          is = accumulate<kNarrowStep>(is, grad_key, grad_value);
        } else {
          is = accumulate<kQueryTile>(is, grad_key, grad_value);
        }
        Role::shared().steps.release(own_.step);
      } while (!is.opens_keys);
      const KeyTarget target = own_.release_keys();
      own_.write_values(target, grad_value);
      own_.write_keys(target, grad_key);
    }
  }

 private:
  // There are no registers for the scores and their gradient at once. So the probabilities are
  // rounded first, and other factors wait in shared memory.
  static constexpr bool kIsCramped = Traits::kSize > 64;

  __device__ __forceinline__ bool is_ordinary(StepFlags is) const {
    return is.ordinary_groups * kGroupRows > own_.group_row();
  }

  // These three return the next step's flags.
  __device__ __forceinline__ StepFlags pass() {
    Role::shared().scores.await_empty(own_.scores);
    own_.hand_over();
    return own_.await_step(own_.step.next());
  }

  template <int kQueries>
  __device__ __forceinline__ StepFlags accumulate(StepFlags is, Gradient& grad_key,
                                                  Gradient& grad_value) {
    using Terms = typename Role::template Terms<kQueries>;
    GroupResult<kQueries> scores(Unwritten{}), grads(Unwritten{});
    RegisterOperand<T, kQueries> probs, grad_scores;
    own_.start_scores(scores, own_.step.stage);
    const bool are_plain = own_.terms().are_plain();
    const Terms offsets(own_.terms().offset);
    if constexpr (!kIsCramped) own_.start_grads(grads);
    Role::shared().scores.await_empty(own_.scores);
    await_products<kIsCramped ? 0 : 1>(scores);
    own_.mask(is, scores);
    if (!own_.is_capped()) {
      own_.exponentiate(scores, are_plain, offsets);
      if constexpr (kIsCramped) probs.round_from(scores);
    } else if constexpr (kIsCramped) {
      weigh_capped(scores, probs);
    }
    const Terms expected(own_.terms().expected_grad);
    if constexpr (kIsCramped) pin(probs), own_.start_grads(grads);
    await_products(grads);
    own_.spread(grads, are_plain);
    if (own_.is_capped()) {
      own_.take_excess(grads, typename Role::template Terms<0>(own_.terms().expected_grad));
      if constexpr (!kIsCramped) weigh_capped(scores, probs);
      own_.load_factors(grad_scores);
      Role::multiply(grad_scores, grads);
    } else if (own_.p().dropout.active()) {
      differentiate_softmax<true>(scores, grads, expected, probs, grad_scores);
    } else {
      differentiate_softmax<false>(scores, grads, expected, probs, grad_scores);
    }

    own_.start_values(grad_value, probs);
    own_.store_scores(grad_scores);
    own_.start_keys(grad_key, grad_scores, own_.step.stage);
    own_.hand_over();
    const StepFlags next = own_.await_step(own_.step.next());
    await_products(grad_value, grad_key, probs, grad_scores);
    return next;
  }

  // This step and all ordinary ones after it, which are most of a long sequence's. A warp runs one
  // instruction after another, so these do without branches. Their products start in pairs, and
  // the work on the first one's result goes under the second:
  //
  //   this step's scores, the last step's grad_key     then the probabilities
  //   their gradient, grad_value                       then the scores' gradient
  __device__ __forceinline__ StepFlags run_in_pairs(Gradient& grad_key, Gradient& grad_value) {
    using Terms = LaneTerms<kQueryTile / kQuadSize>;
    auto& shared = Role::shared();
    // The probabilities, then the scores' gradient. Writing it under a condition that ptxas cannot
    // see through keeps both in the same registers, without which there are too few.
    RegisterOperand<T, kQueryTile> operand{};
    const bool always = own_.launch.query_tiles > 0;
    StepFlags is;
    for (int previous = own_.step.stage;; previous = own_.step.stage, own_.step.advance()) {
      GroupResult<kQueryTile> scores(Unwritten{}), grads(Unwritten{});
      const Terms offsets(own_.terms().offset);
      const EarlyWait room = shared.scores.ask_empty(own_.scores);
      own_.start_scores(scores, own_.step.stage);
      own_.start_keys(grad_key, operand, previous);
      await_products<1>(scores);
      own_.exponentiate(scores, true, offsets);
      await_products(grad_key, operand, scores);
      if (always) operand.round_from(scores), pin(operand);
      if (previous != own_.step.stage) shared.steps.empty({previous}).arrive();

      const auto next = own_.step.next();
      const Terms expected(own_.terms().expected_grad);
      const EarlyWait step(own_.ready(next), next.lap);
      room.finish();
      own_.start_grads(grads);
      own_.start_values(grad_value, operand);
      step.finish();
      is = shared.step[next.stage].is;
      const bool are_plain = shared.terms[next.stage].are_plain();
      await_products<1>(grads);
      grads.by_columns([&](int, int j, float& grad) { grad -= expected[j]; });
      await_products(grad_value, operand, grads);
      if (always) Role::multiply(operand, grads), pin(operand);
      own_.store_scores(operand);
      own_.hand_over();
      if (is.opens_keys || !is_ordinary(is) || !are_plain) break;
    }
    own_.start_keys(grad_key, operand, own_.step.stage);
    await_products(grad_key, operand);
    return is;
  }

  // The same, for a group with room for the scores and their gradient at once.
  __device__ __forceinline__ StepFlags run_at_once(Gradient& grad_key, Gradient& grad_value) {
    using Terms = LaneTerms<kQueryTile / kQuadSize>;
    auto& shared = Role::shared();
    GroupResult<kQueryTile> scores(Unwritten{});
    own_.start_scores(scores, own_.step.stage);
    for (;;) {
      RegisterOperand<T, kQueryTile> probs, grad_scores;
      GroupResult<kQueryTile> grads(Unwritten{});
      const auto next = own_.step.next();
      const Terms offsets(own_.terms().offset), expected(own_.terms().expected_grad);
      const EarlyWait room = shared.scores.ask_empty(own_.scores), step(own_.ready(next), next.lap);
      own_.start_grads(grads);
      room.finish();
      step.finish();
      const StepFlags is = shared.step[next.stage].is;
      const bool are_plain = shared.terms[next.stage].are_plain();
      await_products(scores, grads);
      own_.exponentiate(scores, true, offsets);
      differentiate_softmax<false>(scores, grads, expected, probs, grad_scores);
      own_.store_scores(grad_scores);
      own_.start_values(grad_value, probs);
      own_.start_keys(grad_key, grad_scores, own_.step.stage);
      own_.hand_over();
      if (is.opens_keys || !is_ordinary(is) || !are_plain) {
        await_products(grad_value, grad_key, probs, grad_scores);
        return is;
      }
      own_.start_scores(scores, next.stage);
      await_products<1>(grad_value, grad_key, probs, grad_scores);
      shared.steps.release(own_.step);
    }
  }

  template <class Scores, class Operand>
  __device__ __forceinline__ void weigh_capped(Scores& scores, Operand& probs) const {
    own_.weigh_capped(scores, probs);
    own_.store_factors(scores);
  }

  // The probabilities come in `unrounded` if there was room for them, and otherwise in `probs`.
  // They leave in `probs`, dropped but without dropout's scale.
  template <bool kDropout, class Scores, class Terms, class Operand>
  __device__ __forceinline__ void differentiate_softmax(const Scores& unrounded,
                                                        const Scores& grads, const Terms& expected,
                                                        Operand& probs,
                                                        Operand& grad_scores) const {
    probs.for_each_word([&](int i, int pair, uint32_t& word) {
      float prob[2], grad[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int j = 2 * pair + half;
        const bool kept = !kDropout || own_.keeps(i, j);
        const float factor = !kDropout ? 1.f : kept ? own_.p().dropout.scale : 0.f;
        prob[half] = kIsCramped ? unpack_pair<T>(word, half) : unrounded.at[i][j];
        grad[half] = prob[half] * fmaf(grads.at[i][j], factor, -expected[j]);
        if (!kept) prob[half] = 0.f;
      }
      if (!kIsCramped || kDropout) word = pack_pair<T>(prob[0], prob[1]);
      grad_scores.word(i, pair) = pack_pair<T>(grad[0], grad[1]);
    });
  }

  Role own_;
};

}  // namespace tileformer::hopper
