// The fused GEMM's tiles, and the order in which clusters take them. This runs on the host too.
#pragma once

#include <algorithm>

#include "common/hopper/descriptor.cuh"
#include "kernels/gemm/hopper/fused_gemm.h"

namespace tileformer::hopper {

constexpr int kGemmStages = 3;
constexpr int kClusterSize = 2;  // blocks one above the other, which share their tile of weights

using InputTile = SharedTile<kGemmTileRows, kGemmDepth>;
using ForwardWeightTile = SharedTile<kGemmTileColumns, kGemmDepth>;
using BackwardWeightTile = SharedTile<kGemmDepth, kGemmTileColumns>;
using WeightBox = SharedTile<64, 64>;  // either of those is four of these, one after another
using ProductTile = SharedTile<kGemmTileRows, kGemmTileColumns>;

// Where the scale of a tile's column lies. A multiplying lane's four among 16 are one vector.
TILEFORMER_HOST_DEVICE unsigned column_scale_place(unsigned column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

// The columns are cut into bands whose weights stay in L2. A band is worked through row by row, so
// the input is read from memory once a band.
struct TileOrder {
  int cluster_rows;
  int tile_columns;
  int band;

  static TileOrder of(int m, int n, int k) {
    constexpr int64_t kBandBytes = int64_t{12} << 20;
    const int columns = ceil_div(n, kGemmTileColumns);
    const int64_t widest = std::max<int64_t>(4, kBandBytes / (int64_t{k} * kGemmTileColumns * 2));
    const int bands = static_cast<int>((columns + widest - 1) / widest);
    return {ceil_div(m, kClusterSize * kGemmTileRows), columns, ceil_div(columns, bands)};
  }

  TILEFORMER_HOST_DEVICE int size() const { return cluster_rows * tile_columns; }

  // The first element of the tile of the cluster's block `rank`.
  TILEFORMER_HOST_DEVICE TileCoordinate corner(unsigned index, unsigned rank) const {
    const unsigned first_column = index / (band * cluster_rows) * band;
    const unsigned within = index - first_column * cluster_rows;
    const unsigned rest = tile_columns - first_column;
    const unsigned width = rest < band ? rest : band;
    return {static_cast<int>((within / width * kClusterSize + rank) * kGemmTileRows),
            static_cast<int>((first_column + within % width) * kGemmTileColumns)};
  }
};

}  // namespace tileformer::hopper
