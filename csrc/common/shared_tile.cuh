// A tile of 16-bit elements in shared memory, and every index that goes into or out of it. All of
// this runs on the host too, where the tests prove it.
//
// The tile is cut into panels of at most 64 columns, each stored row by row. Within eight rows of
// a panel, the 16-byte chunks are permuted by an XOR with the row number (the swizzle), so that one
// chunk of each of the eight rows covers all 32 banks.
#pragma once

#include <cute/layout.hpp>
#include <cute/swizzle.hpp>
#include <cute/swizzle_layout.hpp>

#include "common/integer.h"

namespace tileformer {

constexpr int kChunk = 8;  // 16-bit elements in 16 bytes

struct TileCoordinate {
  int row;
  int column;
};

template <int kRowCount, int kColumnCount>
struct SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kSize = kRows * kColumns;
  static constexpr int kPanel = kColumns % 64 == 0 ? 64 : kColumns % 32 == 0 ? 32 : 16;
  static constexpr int kSwizzleBits = kPanel == 64 ? 3 : kPanel == 32 ? 2 : 1;
  static_assert(kRows % 8 == 0 && kColumns % kPanel == 0);

  using EightRows = cute::Layout<cute::Shape<cute::_8, cute::Int<kPanel>>,
                                 cute::Stride<cute::Int<kPanel>, cute::_1>>;
  using Layout = decltype(cute::tile_to_shape(
      cute::composition(cute::Swizzle<kSwizzleBits, 3, 3>{}, EightRows{}),
      cute::Shape<cute::Int<kRows>, cute::Int<kColumns>>{}));

  // Layout{}(base + within), where base.row is a multiple of 8 and the sum stays in base's panel.
  // The swizzle repeats every eight rows and every panel, so it is applied to the rest alone:
  // in an unrolled loop that leaves a few registers per thread, plus constants.
  TILEFORMER_HOST_DEVICE static int offset(TileCoordinate base, TileCoordinate within) {
    const unsigned in_panel = base.column % kPanel;
    const int whole_blocks = (base.column - in_panel) * kRows + base.row * kPanel;
    return whole_blocks + Layout{}(static_cast<unsigned>(within.row), in_panel + within.column);
  }

  // From the byte address of offset(start, within) to that of offset(start + step, within), in a
  // tile aligned to 128 bytes. `within` lies in 16 columns, `step.column` is a multiple of 16, and
  // no bit of it carries. The swizzle is an XOR, so one register serves for all of a lane's
  // addresses.
  TILEFORMER_HOST_DEVICE static uint32_t moved(uint32_t address, TileCoordinate step) {
    const int in_panel = step.column % kPanel;
    return (address ^ 2 * in_panel) + 2 * ((step.column - in_panel) * kRows + step.row * kPanel);
  }
};

template <class Tile>
TILEFORMER_HOST_DEVICE TileCoordinate first_chunk(unsigned thread) {
  constexpr int kChunksPerRow = Tile::kPanel / kChunk;
  return {static_cast<int>(thread / kChunksPerRow),
          static_cast<int>(thread % kChunksPerRow * kChunk)};
}

// Calls `visit(coordinate, offset, inside)` for each chunk that `thread` copies between a tile and
// global memory. `inside` is false where the remainder tile has no data.
template <class Tile, int kThreads, class Visit>
TILEFORMER_HOST_DEVICE void for_each_chunk(unsigned thread, int valid_rows, int valid_columns,
                                           Visit visit) {
  constexpr int kChunksPerRow = Tile::kPanel / kChunk;
  constexpr int kRowsPerPass = kThreads / kChunksPerRow;
  static_assert(kRowsPerPass % 8 == 0);
  const TileCoordinate own = first_chunk<Tile>(thread);
  TILEFORMER_UNROLL
  for (int row = 0; row < Tile::kRows; row += kRowsPerPass) {
    if (Tile::kRows % kRowsPerPass != 0 && row + own.row >= Tile::kRows) break;
    TILEFORMER_UNROLL
    for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
      const TileCoordinate at{row + own.row, column + own.column};
      const bool inside = row < valid_rows - own.row && at.column < valid_columns;
      visit(at, Tile::offset({row, column}, own), inside);
    }
  }
}

// ldmatrix reads a 16 x 16 block as four 8 x 8 matrices, and lane 8 * i + r names row r of the
// i-th. The matrices going down first suit operand A, and operand B stored as [k, n].
TILEFORMER_HOST_DEVICE TileCoordinate matrices_down_first(unsigned lane) {
  return {static_cast<int>(lane % 16), static_cast<int>(lane / 16 * 8)};
}

// The matrices going across first suit operand B stored as [n, k].
TILEFORMER_HOST_DEVICE TileCoordinate matrices_across_first(unsigned lane) {
  return {static_cast<int>(lane % 8 + lane / 16 * 8), static_cast<int>(lane / 8 % 2 * 8)};
}

// An accumulator's element [i][j] in a lane is at this row and column of the warp's result. So the
// four lanes of a quad share rows, and a lane's columns come in neighbouring pairs.
TILEFORMER_HOST_DEVICE int fragment_row(unsigned lane, int i) {
  return 8 * i + static_cast<int>(lane / 4);
}

TILEFORMER_HOST_DEVICE int fragment_column(unsigned lane, int j) {
  return 8 * (j / 2) + j % 2 + static_cast<int>(lane % 4 * 2);
}

// Where a lane stores the pair [i][2 * pair], [i][2 * pair + 1] of an accumulator.
template <class Tile>
TILEFORMER_HOST_DEVICE int fragment_pair_offset(int first_row, unsigned lane, int i, int pair) {
  return Tile::offset({first_row + 8 * i, 8 * pair},
                      {fragment_row(lane, 0), fragment_column(lane, 0)});
}

}  // namespace tileformer
