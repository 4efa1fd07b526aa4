// Matrices spread over a warp's registers, indexed by the lane's own rows and columns: see
// fragment_row and fragment_column. The shapes run on the host too.
#pragma once

#include "common/shared_tile.cuh"

namespace tileformer {

struct Unwritten {};  // asks for an accumulator that a product will overwrite

template <int kRowCount, int kColumnCount>
struct Accumulator {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kLaneColumns = kColumns / 4;
  float at[kLaneRows][kLaneColumns];

  TILEFORMER_HOST_DEVICE Accumulator() : at{} {}
  TILEFORMER_HOST_DEVICE explicit Accumulator(Unwritten) {}

  // Register `index` of the 16 x 8 atom in block row m and block column n.
  TILEFORMER_HOST_DEVICE float& atom(int m, int n, int index) {
    return at[2 * m + index / 2][2 * n + index % 2];
  }

  // Calls `visit(i, j, element)`.
  template <class Visit>
  TILEFORMER_HOST_DEVICE void for_each(Visit visit) {
    TILEFORMER_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      TILEFORMER_UNROLL
      for (int j = 0; j < kLaneColumns; ++j) visit(i, j, at[i][j]);
    }
  }

  // The same column by column, so that what belongs to a column need not stay in a register.
  template <class Visit>
  TILEFORMER_HOST_DEVICE void by_columns(Visit visit) {
    TILEFORMER_UNROLL
    for (int j = 0; j < kLaneColumns; ++j) {
      TILEFORMER_UNROLL
      for (int i = 0; i < kLaneRows; ++i) visit(i, j, at[i][j]);
    }
  }
};

// Where the 8-column chunk lies that a lane holds after its quad has traded chunks `first` to
// `first + 3`. Chunks are counted along the lane's first row, and on into its next.
template <int kChunksPerRow>
TILEFORMER_HOST_DEVICE TileCoordinate traded_chunk(unsigned lane, int first) {
  const int along = first % kChunksPerRow + static_cast<int>(lane % 4);
  const int wraps = first % kChunksPerRow + 4 > kChunksPerRow && along >= kChunksPerRow ? 1 : 0;
  return {fragment_row(lane, first / kChunksPerRow + wraps),
          (along - wraps * kChunksPerRow) * kChunk};
}

// 16 columns of operand A. A register holds the same pair of columns as an accumulator's
// [i][2 * pair] and [i][2 * pair + 1], so one product's result feeds the next without moving.
template <int kRows>
struct OperandSlice {
  uint32_t pairs[kRows / 8][2];

  // Register `index` of the 16 x 16 atom in block row m.
  TILEFORMER_HOST_DEVICE uint32_t& atom(int m, int index) {
    return pairs[2 * m + index % 2][index / 2];
  }
};

}  // namespace tileformer
