// Hashing a sequence of words.
#pragma once

#include <cstdint>

namespace tileformer {

// The hash of the sequence so far, and `word`. Every bit of the result depends on all of theirs.
constexpr uint64_t mixed(uint64_t hash, uint64_t word) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio
  hash = (hash ^ word ^ kOdd) * kOdd;
  hash = (hash ^ hash >> 32) * kOdd;
  return hash ^ hash >> 29;
}

}  // namespace tileformer
