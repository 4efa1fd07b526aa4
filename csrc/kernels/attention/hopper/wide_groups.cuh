// For heads of over 128, one gradient of 64 keys fills a warpgroup's registers. So the two groups
// have the same keys. The first forms the probabilities and grad_value. The second takes the
// probabilities from shared memory, leaves the scores' gradient in their place, and forms grad_key.
#pragma once

#include "kernels/attention/hopper/key_role.cuh"

namespace tileformer::hopper {

template <class Traits, class T, bool kOfValues>
class WideGroup {
  using Role = KeyRole<Traits, T>;
  using Gradient = typename Role::Gradient;
  using Terms = typename Role::template Terms<kQueryTile>;
  using Scores = GroupResult<kQueryTile>;
  using Operand = RegisterOperand<T, kQueryTile>;

 public:
  __device__ __forceinline__ WideGroup(const BackwardLaunch& launch, int warp)
      : own_{launch, warp % kGroupWarps * kWarpRows} {}

  __device__ __forceinline__ void run() {
    StepFlags is = own_.await_step(own_.step);
    while (!is.ends_block) {
      Gradient gradient;
      Role::shared().keys.await_full(own_.keys);
      do {
        if (__builtin_expect(is.groups == 0, false)) {
          await_scores();
          pass_scores();
        } else if constexpr (kOfValues) {
          add_to_values(is, gradient);
        } else {
          add_to_keys(gradient);
        }
        Role::shared().steps.release(own_.step);
        is = own_.await_step(own_.step);
      } while (!is.opens_keys);
      const KeyTarget target = own_.release_keys();
      kOfValues ? own_.write_values(target, gradient) : own_.write_keys(target, gradient);
    }
  }

 private:
  __device__ __forceinline__ void await_scores() const {
    if constexpr (kOfValues) return Role::shared().scores.await_empty(own_.scores);
    Role::shared().has_probs[own_.scores.stage].wait(own_.scores.lap);
  }

  __device__ __forceinline__ void pass_scores() {
    if constexpr (!kOfValues) return own_.hand_over();
    Role::shared().has_probs[own_.scores.stage].arrive();
    own_.scores.advance();
  }

  __device__ __forceinline__ void add_to_values(StepFlags is, Gradient& grad_value) {
    Scores scores(Unwritten{});
    Operand probs;
    own_.start_scores(scores, own_.step.stage);
    const bool are_plain = own_.terms().are_plain();
    const Terms offsets(own_.terms().offset);
    await_scores();
    await_products(scores);
    own_.mask(is, scores);
    if (own_.is_capped()) {
      own_.weigh_capped(scores, probs);
      own_.store_factors(scores);
      pass_scores();
    } else {
      own_.exponentiate(scores, are_plain, offsets);
      probs.round_from(scores);
      own_.store_scores(probs);
      pass_scores();
      if (own_.p().dropout.active()) drop(probs);
    }
    own_.start_values(grad_value, probs);
    await_products(grad_value, probs);
  }

  __device__ __forceinline__ void drop(Operand& probs) const {
    probs.for_each_word([&](int i, int pair, uint32_t& word) {
      word &= (own_.keeps(i, 2 * pair) ? 0xffffU : 0U) |
              (own_.keeps(i, 2 * pair + 1) ? 0xffff0000U : 0U);
    });
  }

  __device__ __forceinline__ void add_to_keys(Gradient& grad_key) {
    Scores grads(Unwritten{});
    Operand grad_scores;
    own_.start_grads(grads);
    const bool are_plain = own_.terms().are_plain();
    const Terms expected(own_.terms().expected_grad);
    await_products(grads);
    own_.spread(grads, are_plain);
    own_.take_excess(grads, expected);
    await_scores();
    own_.load_factors(grad_scores);
    Role::multiply(grad_scores, grads);
    own_.start_keys(grad_key, grad_scores, own_.step.stage);
    own_.store_scores(grad_scores);
    pass_scores();
    await_products(grad_key, grad_scores);
  }

  Role own_;
};

}  // namespace tileformer::hopper
