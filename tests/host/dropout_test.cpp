// The generator, and the masks made from it.
#include "common/dropout.h"

#include <gtest/gtest.h>

#include <bit>

namespace tileformer {
namespace {

TEST(Philox, GivesThePublishedValuesAtTenRounds) {
  const PhiloxWords words = philox<10>({0, 0, 0, 0}, 0);
  EXPECT_EQ(words.x, 0x6627e8d5U);
  EXPECT_EQ(words.y, 0xe169c58dU);
  EXPECT_EQ(words.z, 0xbc57ac4cU);
  EXPECT_EQ(words.w, 0x9b00dbd8U);
}

TEST(Dropout, DropsAtTheRateAndKeepsTheMean) {
  constexpr int kWords = 1 << 19;
  const uint64_t seed = 7;
  for (const double rate : {1e-3, 0.05, 0.1, 0.25, 0.5, 0.77, 0.999}) {
    const Dropout dropout = Dropout::with_rate(rate, &seed, DropoutSite::kActivation);
    double kept = 0;
    for (int word = 0; word < kWords; ++word) {
      kept += std::popcount(dropout.keep_word(seed, word / 64, word % 64));
    }
    kept /= kWords * kKeepWordBits;
    EXPECT_NEAR(1 - kept, rate, std::min(0.002, rate / 20));
    EXPECT_NEAR(kept * dropout.scale, 1, 5 * std::sqrt(rate / (1 - rate) / kWords / kKeepWordBits));
  }
}

TEST(Dropout, TheEndsOfTheRangeAreExact) {
  const uint64_t seed = 7;
  EXPECT_FALSE(Dropout::with_rate(0, &seed, DropoutSite::kAttention).active());
  const Dropout all = Dropout::with_rate(1, &seed, DropoutSite::kAttention);
  EXPECT_EQ(all.keep_word(seed, 3, 4), 0);
  EXPECT_EQ(all.scale, 0);
}

}  // namespace
}  // namespace tileformer
