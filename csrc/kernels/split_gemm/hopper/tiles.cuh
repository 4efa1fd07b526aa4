// The split GEMM's tiles, which thread holds what, and the order of work. This runs on the host
// too.
//
// wgmma does not mind which row of the left operand, or which column of the right, stands where. So
// a lane takes two neighbouring rows, which makes its loads free of bank conflicts either way
// round; and four neighbouring columns in every sixteen, which it stores as one vector.
#pragma once

#include "common/hopper/descriptor.cuh"
#include "kernels/split_gemm/hopper/split_gemm.h"

namespace tileformer::hopper {

constexpr int kLaneColumnsTogether = 4;
constexpr int kColumnGroup = 16;

// A float counts as two of a SharedTile's elements.
template <bool kTransposed>
using LeftTile = std::conditional_t<kTransposed, SharedTile<kSplitDepth, 2 * kSplitTileRows>,
                                    SharedTile<kSplitTileRows, 2 * kSplitDepth>>;

// One part of a run of the right operand. Global memory holds [column tile][run][part] of these.
template <int kColumns>
using PartTile = SharedTile<kColumns, kSplitDepth>;

// Of an accumulator's element [i][j], within the warp's rows and the tile's columns.
TILEFORMER_HOST_DEVICE int split_row(unsigned lane, int i) {
  return static_cast<int>(lane / 4 * 2) + i;
}

TILEFORMER_HOST_DEVICE int split_column(unsigned lane, int j) {
  return j / kLaneColumnsTogether * kColumnGroup + j % kLaneColumnsTogether +
         static_cast<int>(lane % 4 * kLaneColumnsTogether);
}

// The row of a PartTile that holds this column.
TILEFORMER_HOST_DEVICE int part_row(unsigned column) {
  const unsigned within = column % kColumnGroup;
  return static_cast<int>(column - within) +
         fragment_column(within / kLaneColumnsTogether, static_cast<int>(within % 4));
}

// Of every eight terms, a lane holds two in each of its rows. This is where two of those four
// floats lie: the terms of row `which`, or in a transposed tile the rows of term `which`.
template <bool kTransposed>
TILEFORMER_HOST_DEVICE int left_pair_offset(int warp, unsigned lane, int eight, int which) {
  const int term = fragment_column(lane, 0);
  if constexpr (kTransposed) {
    return LeftTile<true>::offset({8 * eight, 2 * kWarpRows * warp},
                                  {term + which, 2 * split_row(lane, 0)});
  } else {
    return LeftTile<false>::offset({kWarpRows * warp, 16 * eight},
                                   {split_row(lane, which), 2 * term});
  }
}

struct SplitWork {
  TileCoordinate corner;
  int share;
  int first_run;
  int end_run;

  TILEFORMER_HOST_DEVICE static int count(const SplitShape& s) {
    return s.row_tiles() * s.column_tiles() * s.shares;
  }

  // Share by share, and then row by row through bands of columns, so that the blocks that run at
  // one time read the same operands.
  TILEFORMER_HOST_DEVICE static SplitWork at(const SplitShape& s, unsigned index) {
    constexpr unsigned kBand = 12;
    const unsigned rows = s.row_tiles();
    const unsigned columns = s.column_tiles();
    const unsigned share = index / (rows * columns);
    const unsigned tile = index - share * rows * columns;
    const unsigned first_column = tile / (kBand * rows) * kBand;
    const unsigned within = tile - first_column * rows;
    const unsigned width = columns - first_column < kBand ? columns - first_column : kBand;
    const auto boundary = [&](unsigned i) { return static_cast<int>(i * s.runs() / s.shares); };
    return {{static_cast<int>(within / width * kSplitTileRows),
             static_cast<int>((first_column + within % width) * s.tile_columns)},
            static_cast<int>(share),
            boundary(share),
            boundary(share + 1)};
  }
};

}  // namespace tileformer::hopper
