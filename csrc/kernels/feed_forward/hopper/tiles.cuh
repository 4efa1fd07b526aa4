// The tiles of the feed-forward kernels, and the bits that go with a tile of hidden activations.
// All of this runs on the host too.
#pragma once

#include "common/dropout.h"
#include "common/fragments.cuh"
#include "common/hopper/descriptor.cuh"
#include "kernels/feed_forward/plan.h"

namespace tileformer::feed_forward {

static_assert(kTileSize == hopper::kGroupRows);

template <int kWidth>
using RowTile = SharedTile<kTileSize, kWidth>;  // of tokens, or of the up weight
template <int kWidth>
using DownTile = SharedTile<kWidth, kTileSize>;

// Dropout's words or ReLU's gates, for 64 tokens and 64 hidden units.
struct TileWords {
  static constexpr int kWords = kTileSize / kKeepWordBits;
  alignas(8) uint32_t at[kWords][kTileSize];
};

// A lane's 32 bits where the rows are tokens. Its quad has four words, of two rows, and each byte
// here has a field of two bits from each of them.
struct TokenRowBits {
  uint32_t bits = 0;

  TILEFORMER_HOST_DEVICE static TokenRowBits read(const TileWords& words, int warp_row,
                                                  unsigned lane) {
    TokenRowBits own;
    TILEFORMER_UNROLL
    for (int field = 0; field < 4; ++field) {
      const uint32_t word = words.at[field / 2][warp_row + fragment_row(lane, field % 2)];
      own.bits |= (word >> fragment_column(lane, 0) & 0x03030303U) << 2 * field;
    }
    return own;
  }

  // Of the accumulator's element [i][j].
  TILEFORMER_HOST_DEVICE static constexpr uint32_t mask(int i, int j) {
    return 1U << (j / 2 % 4 * 8 + (j / 8 * 2 + i) * 2 + j % 2);
  }

  TILEFORMER_HOST_DEVICE bool operator()(int i, int j) const { return (bits & mask(i, j)) != 0; }

  // Undoes `read`: after trading at distances 1 and 2, lane q of a quad has the word of field q.
  TILEFORMER_HOST_DEVICE void trade(uint32_t others, unsigned lane, int distance) {
    const uint32_t lower = distance == 1 ? 0x33333333U : 0x0f0f0f0fU;
    bits = (lane & distance) == 0 ? (bits & lower) | (others & lower) << 2 * distance
                                  : (bits & ~lower) | (others & ~lower) >> 2 * distance;
  }

  TILEFORMER_HOST_DEVICE static WordPlace traded_place(unsigned lane) {
    return {fragment_row(lane, static_cast<int>(lane % 2)), lane % 4 / 2};
  }
};

// The same where the rows are hidden units. A warp's 16 units lie in one word of each token.
struct UnitRowBits {
  uint32_t bits = 0;

  TILEFORMER_HOST_DEVICE static UnitRowBits read(const TileWords& words, int warp_row,
                                                 unsigned lane) {
    const int first_bit = warp_row % kKeepWordBits + fragment_row(lane, 0);
    UnitRowBits own;
    TILEFORMER_UNROLL
    for (int j = 0; j < kTileSize / 4; ++j) {
      const uint32_t word = words.at[warp_row / kKeepWordBits][fragment_column(lane, j)];
      own.bits += (word >> first_bit & 0x101U) * mask(0, j);
    }
    return own;
  }

  TILEFORMER_HOST_DEVICE static constexpr uint32_t mask(int i, int j) {
    return 1U << (j / 8 * 16 + i * 8 + j % 8);
  }

  TILEFORMER_HOST_DEVICE bool operator()(int i, int j) const { return (bits & mask(i, j)) != 0; }
};

}  // namespace tileformer::feed_forward
