// The one table of the float32 kernels' tile sizes.
//
// A block owns some rows (queries in the forward, keys in the backward) and streams the other axis
// past them a step at a time. It has only as many warps as its rows need, and works through a step
// in slabs, as far as the axis goes. So a short head costs its own work, in units of 16.
#pragma once

#include <algorithm>
#include <array>
#include <climits>

#include "common/dropout.h"

namespace tileformer::portable::float32 {

constexpr int kAtomRows = 16;
constexpr int kAnyLength = INT_MAX;

struct TileShape {
  int head_size;  // smaller ones are padded to it
  int longest;    // owned axis that this shape is chosen for
  int warp_rows;
  int most_warps;
  int step;
  int slab;
  bool resident_in_registers;
  int blocks_per_multiprocessor;  // sets the register budget
  int grad_query_columns = 0;     // that a warp takes at a time
};

// The first that fits is taken.
constexpr std::array kForwardShapes = {
    TileShape{8, 64, 16, 4, 64, 32, true, 5},
    TileShape{8, kAnyLength, 32, 4, 64, 64, true, 3},
    TileShape{16, 128, 16, 4, 64, 32, true, 4},
    TileShape{16, kAnyLength, 32, 4, 64, 32, true, 3},
    TileShape{32, 64, 16, 4, 64, 64, true, 3},
    TileShape{32, kAnyLength, 32, 4, 64, 32, true, 2},
    TileShape{64, kAnyLength, 16, 8, 32, 32, false, 2},
    TileShape{128, kAnyLength, 16, 4, 32, 32, false, 2},
};

constexpr std::array kBackwardShapes = {
    TileShape{8, 64, 16, 4, 64, 16, true, 5, 8},
    TileShape{8, kAnyLength, 32, 4, 64, 16, true, 4, 8},
    TileShape{16, kAnyLength, 16, 4, 64, 16, true, 4, 16},
    TileShape{32, 64, 16, 4, 32, 32, false, 3, 16},
    TileShape{32, kAnyLength, 32, 4, 64, 32, false, 2, 32},
    TileShape{64, 128, 32, 4, 32, 16, false, 2, 32},
    TileShape{64, kAnyLength, 16, 4, 32, 32, false, 3, 32},
    TileShape{128, kAnyLength, 16, 4, 16, 16, false, 2, 32},
};

// An axis in equal tiles of whole warps. Each tile starts a word of dropout bits.
struct Tiling {
  int tiles;
  int warps;

  static constexpr Tiling of(const TileShape& shape, int length) {
    const int rows = std::max(length, 1);
    const int tiles = ceil_div(rows, shape.most_warps * shape.warp_rows);
    const int tile_rows = tiles == 1 ? rows : round_up(ceil_div(rows, tiles), kKeepWordBits);
    return {tiles, ceil_div(tile_rows, shape.warp_rows)};
  }
};

}  // namespace tileformer::portable::float32
