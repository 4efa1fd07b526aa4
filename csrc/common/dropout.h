// The one dropout mask that every kernel uses: element (row, column) of a site is kept if bit
// column % 32 of keep_word(row, column / 32) is set. Nothing is stored; a backward draws it again.
//
// Each element is dropped when its own random binary fraction is below the rate. The 32
// comparisons of a word run side by side, one binary digit of the rate per random word, so they
// cost one logic instruction per digit, and a rate that needs few digits uses few random bits.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/philox.h"

namespace tileformer {

constexpr int kKeepWordBits = 32;

enum class DropoutSite : uint8_t { kAttention, kAttentionOutput, kActivation, kFeedForwardOutput };

struct Dropout {
  static constexpr int kDigitsPerDraw = 4;
  static constexpr int kMostDraws = 8;

  const uint64_t* seed = nullptr;  // on the device; null turns dropout off
  DropoutSite site = DropoutSite::kAttention;
  int draws = 0;           // Philox calls per word; none drops everything
  uint32_t threshold = 0;  // the rate in use is threshold / 16^draws
  float scale = 1.F;       // of survivors: 1 / (1 - the rate in use)

  // Rounds `rate` to the fewest hexadecimal digits that move neither it nor 1 - rate by more than
  // one part in 512.
  static Dropout with_rate(double rate, const uint64_t* seed, DropoutSite site) {
    if (rate <= 0) return {};
    Dropout dropout{.seed = seed, .site = site, .scale = 0.F};
    if (rate >= 1) return dropout;
    double steps = 1;
    double rounded = 0;
    do {
      ++dropout.draws;
      steps *= 1 << kDigitsPerDraw;
      rounded = std::min(std::round(rate * steps), steps - 1);
    } while (dropout.draws < kMostDraws &&
             std::abs(rounded / steps - rate) > std::min(rate, 1 - rate) / 512);
    dropout.threshold = static_cast<uint32_t>(rounded);
    dropout.scale = static_cast<float>(steps / (steps - rounded));
    return dropout;
  }

  TILEFORMER_HOST_DEVICE bool active() const { return seed != nullptr; }

  TILEFORMER_HOST_DEVICE uint64_t key() const { return active() ? *seed : 0; }

  TILEFORMER_HOST_DEVICE uint32_t keep_word(uint64_t key, int64_t row, int64_t word) const {
    uint32_t below = draws == 0 ? ~0U : 0U;
    uint32_t digits = threshold;
    // From the last digit to the first: a digit that differs from the rate's decides, and an equal
    // one leaves the verdict of the later digits.
    const auto compare = [&](uint32_t random) {
      const uint32_t digit = 0U - (digits & 1U);
      below = (~random & digit) | (below & (~random | digit));
      digits >>= 1;
    };
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int draw = 0; draw < draws; ++draw) {
      const uint32_t purpose = static_cast<uint32_t>(site) * kMostDraws + draw;
      const PhiloxWords random =
          philox({static_cast<uint32_t>(row), purpose, static_cast<uint32_t>(word),
                  static_cast<uint32_t>(row >> 32)},
                 key);
      compare(random.x);
      compare(random.y);
      compare(random.z);
      compare(random.w);
    }
    return ~below;
  }
};

}  // namespace tileformer
