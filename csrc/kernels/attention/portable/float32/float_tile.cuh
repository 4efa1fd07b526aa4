// A tile of floats in shared memory, and which of them a lane takes. This runs on the host too.
//
// A product may take its summed index in any order, and its result's columns too. Both orders are
// chosen so that a lane's elements are neighbours in memory, and so that an accumulator serves as
// the next product's operand A without moving.
#pragma once

#include "common/fragments.cuh"

namespace tileformer::portable::float32 {

constexpr int kVectorFloats = 4;
constexpr int kBanks = 32;

// Row by row, with the 16-byte vectors of every eight rows permuted by an XOR, so that none of the
// accesses below has a bank conflict.
template <int kColumnCount>
struct FloatTile {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kPanel = kColumns < kBanks ? kColumns : kBanks;
  static_assert(kColumns % kPanel == 0 && kPanel % 8 == 0);

  // base.row is a multiple of 8, and the sum stays in base's panel. With a constant base, that
  // leaves a few registers per thread, plus constants.
  TILEFORMER_HOST_DEVICE static int offset(TileCoordinate base, TileCoordinate within) {
    const int row = within.row;
    const int swizzle = kPanel == 8    ? (row & 4) >> 1
                        : kPanel == 16 ? row & 6
                                       : (row & 6) ^ (row >> 2 & 1) ^ (row & 1) << 2;
    const int in_panel = base.column & (kPanel - 1);
    return base.row * kColumns + base.column - in_panel +
           ((row * kColumns + in_panel + within.column) ^ swizzle * kVectorFloats);
  }
};

// A warp copies a tile a band of rows at a time.
template <class Tile>
struct RowBand {
  static constexpr int kRows = Tile::kColumns == 8 ? 16 : 8;
  static constexpr int kSize = kRows * Tile::kColumns;

  // Calls `visit(coordinate, offset)` for each vector that `lane` copies.
  template <class Visit>
  TILEFORMER_HOST_DEVICE static void for_each_vector(unsigned lane, Visit visit) {
    constexpr int kPerRow = Tile::kPanel / kVectorFloats;
    TILEFORMER_UNROLL
    for (int row = 0; row < kRows; row += kWarpSize / kPerRow) {
      const TileCoordinate own{row + static_cast<int>(lane / kPerRow),
                               static_cast<int>(lane % kPerRow * kVectorFloats)};
      TILEFORMER_UNROLL
      for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
        visit(TileCoordinate{own.row, column + own.column}, Tile::offset({0, column}, own));
      }
    }
  }
};

// A quad shares kColumns of a row as runs: a lane has kLength neighbours in every kSpan columns.
// That is how it reads an operand whose columns are summed, and how it holds a result.
template <int kColumns>
struct Runs {
  static constexpr int kLength = kColumns == 8 ? 2 : kVectorFloats;
  static constexpr int kSpan = 4 * kLength;
  static constexpr int kCount = kColumns / kSpan;

  TILEFORMER_HOST_DEVICE static TileCoordinate first(unsigned lane) {
    return {fragment_row(lane, 0), static_cast<int>(lane % 4 * kLength)};
  }
};

// Operand B where the tile's rows are summed. A lane reads kAtoms neighbours of a row, one for each
// of as many atoms, and the result comes out in Runs.
template <int kColumns>
struct SummedRows {
  static constexpr int kAtoms = kColumns < kBanks ? kColumns / 8 : kVectorFloats;
  static constexpr int kSpan = 8 * kAtoms;

  // For the row that meets operand A's element [i][j], j being 0 or 1.
  TILEFORMER_HOST_DEVICE static TileCoordinate first(unsigned lane, int j) {
    const int n = fragment_row(lane, 0);
    return {fragment_column(lane, j), kAtoms == 4 ? n / 2 * 4 + n % 2 * 16 : n * kAtoms};
  }

  // Where in a lane's row of the result the element `side` (0 or 1) of an atom's pair belongs.
  TILEFORMER_HOST_DEVICE static constexpr int slot(int atom, int side) {
    return atom / kAtoms * 2 * kAtoms + side * kAtoms + atom % kAtoms;
  }
};

}  // namespace tileformer::portable::float32
