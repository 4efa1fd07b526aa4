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

struct WordPlace {
  int64_t row;
  uint32_t word;
};

struct Dropout {
  static constexpr int kDigitsPerDraw = 4;
  static constexpr int kMostDraws = 8;
  static constexpr uint32_t kPurposes = 4 * kMostDraws;       // a draw at a site
  static constexpr uint64_t kPhiloxKey = 0x243F6A8885A308D3;  // any will do; these are digits of pi

  const uint64_t* seed = nullptr;  // on the device; null turns dropout off
  DropoutSite site = DropoutSite::kAttention;
  int draws = 0;           // Philox calls per word; none drops everything
  uint32_t threshold = 0;  // the rate in use is threshold / 16^draws
  float scale = 1.F;       // of survivors: 1 / (1 - the rate in use)

  // Rounds `rate` to the fewest hexadecimal digits that move it by at most 0.0016, and neither it
  // nor 1 - rate by more than one part in 50. Each digit costs a draw.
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
             std::abs(rounded / steps - rate) > std::min({rate / 50, (1 - rate) / 50, 0.0016}));
    dropout.threshold = static_cast<uint32_t>(rounded);
    dropout.scale = static_cast<float>(steps / (steps - rounded));
    return dropout;
  }

  TILEFORMER_HOST_DEVICE bool active() const { return seed != nullptr; }

  TILEFORMER_HOST_DEVICE uint64_t key() const { return active() ? *seed : 0; }

  // Fills words[i] for `place_of(i)`. The generators run side by side, which hides their latency.
  template <int kCount, class PlaceOf>
  TILEFORMER_HOST_DEVICE void keep_words(uint64_t key, uint32_t (&words)[kCount],
                                         PlaceOf place_of) const {
    TILEFORMER_UNROLL
    for (uint32_t& word : words) word = draws == 0 ? 0U : ~0U;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int draw = 0; draw < draws; ++draw) {
      const uint32_t purpose = static_cast<uint32_t>(site) * kMostDraws + draw;
      TILEFORMER_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const WordPlace place = place_of(i);
        // With the seed in the counter, the round keys are constants in the instructions.
        const PhiloxWords random =
            philox({static_cast<uint32_t>(place.row), static_cast<uint32_t>(key),
                    place.word * kPurposes + purpose,
                    static_cast<uint32_t>((key >> 32) + (place.row >> 32))},
                   kPhiloxKey);
        // From the last digit to the first: a digit that differs from the rate's decides, and an
        // equal one leaves the verdict of the later digits.
        int position = draw * kDigitsPerDraw;
        TILEFORMER_UNROLL
        for (const uint32_t bits : {random.x, random.y, random.z, random.w}) {
          const uint32_t digit = 0U - (threshold >> position++ & 1U);
          words[i] = (bits & ~digit) | (words[i] & (bits | ~digit));
        }
      }
    }
  }

  TILEFORMER_HOST_DEVICE uint32_t keep_word(uint64_t key, int64_t row, int64_t word) const {
    uint32_t words[1];
    keep_words(key, words, [&](int) { return WordPlace{row, static_cast<uint32_t>(word)}; });
    return words[0];
  }
};

}  // namespace tileformer
