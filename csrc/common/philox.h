// Philox4x32, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).
#pragma once

#include "common/integer.h"

namespace tileformer {

struct PhiloxWords {
  uint32_t x, y, z, w;
};

// Seven rounds are the fewest that pass BigCrush; the usual ten add only a safety margin.
template <int kRounds = 7>
TILEFORMER_HOST_DEVICE PhiloxWords philox(PhiloxWords counter, uint64_t key) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
  TILEFORMER_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t first = uint64_t{0xD2511F53U} * counter.x;
    const uint64_t second = uint64_t{0xCD9E8D57U} * counter.z;
    counter = {
        static_cast<uint32_t>(second >> 32) ^ counter.y ^ key_low, static_cast<uint32_t>(second),
        static_cast<uint32_t>(first >> 32) ^ counter.w ^ key_high, static_cast<uint32_t>(first)};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return counter;
}

}  // namespace tileformer
