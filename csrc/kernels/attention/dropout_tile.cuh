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
    TILEFORMER_UNROLL
    for (int first = 0; first < kWords * kQueries; first += kThreads) {
      const unsigned index = first + thread;
      if (kWords * kQueries % kThreads != 0 && index >= kWords * kQueries) break;
      const unsigned word = index / kQueries;
      const unsigned query = index % kQueries;
      words[word][query] =
          dropout.keep_word(key, first_row + query, first_key / kKeepWordBits + word) >>
          first_key % kKeepWordBits;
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
