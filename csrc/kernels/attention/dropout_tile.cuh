// A tile's dropout bits in shared memory. The block draws each word once, and any lane can then
// look up its own scores, whichever way round it holds them.
#pragma once

#include "common/dropout.h"
#include "common/fragments.cuh"

namespace tileformer {

template <int kQueries, int kKeys>
struct DropoutTile {
  static constexpr int kWords = ceil_div(kKeys, kKeepWordBits);
  static_assert(kKeys % kKeepWordBits == 0 || kKeepWordBits % kKeys == 0);
  alignas(8) uint32_t words[kWords][kQueries];  // bit 0 of word 0 is the tile's first key

  template <int kThreads>
  TILEFORMER_HOST_DEVICE void draw(unsigned thread, const Dropout& dropout, uint64_t key,
                                   int64_t first_row, unsigned first_key) {
    constexpr int kAll = kWords * kQueries;
    if (kThreads > kAll && thread >= kAll) return;
    uint32_t own[ceil_div(kAll, kThreads)];
    dropout.keep_words(key, own, [&](int i) {
      const unsigned index = i * kThreads + thread;
      return WordPlace{first_row + index % kQueries, first_key / kKeepWordBits + index / kQueries};
    });
    TILEFORMER_UNROLL
    for (int i = 0; i < ceil_div(kAll, kThreads); ++i) {
      const unsigned index = i * kThreads + thread;
      if (index < kAll)
        words[index / kQueries][index % kQueries] = own[i] >> first_key % kKeepWordBits;
    }
  }

  // For element [i][j] of a warp whose rows are the tile's queries from `warp_row` on.
  TILEFORMER_HOST_DEVICE bool keeps(int warp_row, unsigned lane, int i, int j) const {
    const int key = fragment_column(0, j);
    const uint32_t word = words[key / kKeepWordBits][warp_row + fragment_row(lane, i)];
    return (word >> fragment_column(lane, 0) & 1U << key % kKeepWordBits) != 0;
  }

  // Likewise where the rows are keys. A warp's keys lie in one word.
  TILEFORMER_HOST_DEVICE bool keeps_transposed(unsigned warp_row, unsigned lane, int i,
                                               int j) const {
    const uint32_t word = words[warp_row / kKeepWordBits][fragment_column(lane, j)];
    return (word & 1U << (warp_row % kKeepWordBits + fragment_row(lane, i))) != 0;
  }
};

}  // namespace tileformer
