// A warp's result, summed over an axis of any length.
//
// Rounding errors grow with the number of additions. So every kBankedTerms terms, the sum so far
// moves to a bank in local memory. What that addition rounds away stays in the registers, and goes
// in with the next.
#pragma once

#include "common/fragments.cuh"

namespace tileformer::portable::float32 {

constexpr int kBankedTerms = 512;

// Apart from the sum itself, or the compiler would keep that in local memory too.
template <class Result>
class Bank {
 public:
  __device__ __forceinline__ Bank() {}

  // The first deposit opens the bank. In later ones, `shrink(i)` multiplies what row i holds.
  template <class Shrink>
  __device__ __forceinline__ void deposit(Result& recent, bool first, Shrink shrink) {
    recent.for_each([&](int i, int j, float& added) {
      const float kept = first ? 0.f : __fmul_rn(at(i, j), shrink(i));
      const float sum = kept + added;
      at(i, j) = sum;
      added = isfinite(sum) ? kept - sum + added : 0.f;
    });
  }

  template <class Shrink>
  __device__ __forceinline__ void withdraw(Result& recent, Shrink shrink) {
    recent.for_each([&](int i, int j, float& sum) { sum = fmaf(at(i, j), shrink(i), sum); });
  }

 private:
  // An index that the compiler cannot know keeps the bank out of the registers.
  __device__ __forceinline__ float& at(int i, int j) {
    return values_[threadIdx.y + i][j];  // blocks have one dimension
  }

  alignas(16) float values_[Result::kLaneRows][Result::kLaneColumns];
};

}  // namespace tileformer::portable::float32
