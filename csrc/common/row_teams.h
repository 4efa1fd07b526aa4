// How the row kernels (norm, softmax, activation) divide a [rows, width] matrix.
//
// A thread owns a pack of 8 columns in a few consecutive rows. The threads that lie side by side
// form a team (threadIdx.x), and a block stacks teams on different rows (threadIdx.y). A thread
// keeps its columns for the whole kernel, so weights and column sums stay in its registers.
#pragma once

#include <algorithm>

#include "common/integer.h"

namespace tileformer {

constexpr int kPackSize = 8;
constexpr int kQuadSize = 4;  // lanes whose packs make up one dropout word
constexpr int kLargestTeam = 512;
constexpr int kStackedBlockThreads = 256;  // teams are stacked up to this many threads

// 64 bytes of each matrix in flight per thread.
constexpr int rows_per_thread(int element_bytes) { return element_bytes == 4 ? 2 : 4; }

struct RowTeams {
  int team_size;  // a power of two from kQuadSize to a warp, or whole warps
  int teams;      // per block

  static RowTeams across(int64_t width, int largest_team = kLargestTeam) {
    const auto packs =
        static_cast<int>(std::min<int64_t>(ceil_div(width, kPackSize), largest_team));
    int team_size = kQuadSize;
    while (team_size < std::min(packs, kWarpSize)) team_size *= 2;
    if (packs > kWarpSize) team_size = round_up(packs, kWarpSize);
    return {team_size, std::max(1, kStackedBlockThreads / team_size)};
  }

  int threads() const { return team_size * teams; }
  int columns() const { return team_size * kPackSize; }

  // Whether a team holds its rows at once, in whole packs.
  bool holds(int64_t width) const { return width % kPackSize == 0 && width <= columns(); }

  // How many times a block's worth of rows fits in `rows`.
  int64_t steps(int64_t rows, int rows_each) const { return ceil_div(rows, teams * rows_each); }
};

// The packs of one thread in one step: kRows of them, one above the other.
template <int kRows>
struct PackPlace {
  int64_t first_row;
  int64_t column;
  int rows;        // that exist, of kRows
  int columns;     // that exist, of kPackSize
  int stride = 1;  // between them

  // `chunk` counts a team's widths along the row. Where rows are not whole vectors, elements move
  // one by one. A team that `interleaves` then still touches neighbours together, but dropout's
  // words no longer fit its packs.
  TILEFORMER_HOST_DEVICE static PackPlace of(RowTeams shape, int team, int member, int64_t step,
                                             int64_t chunk, int64_t total_rows, int64_t width,
                                             bool interleaves = false) {
    const int64_t first_row = (step * shape.teams + team) * kRows;
    const int rows = existing(total_rows - first_row, kRows);
    if (!interleaves) {
      const int64_t column = (chunk * shape.team_size + member) * kPackSize;
      return {first_row, column, rows, existing(width - column, kPackSize)};
    }
    const int64_t column = chunk * shape.team_size * kPackSize + member;
    const int ahead = existing(width - column, shape.team_size * kPackSize);
    return {first_row, column, rows, (ahead + shape.team_size - 1) / shape.team_size,
            shape.team_size};
  }

  TILEFORMER_HOST_DEVICE int count(int row) const { return row < rows ? columns : 0; }

  TILEFORMER_HOST_DEVICE int64_t offset(int row, int64_t pitch) const {
    return (first_row + row) * pitch + column;
  }

 private:
  TILEFORMER_HOST_DEVICE static int existing(int64_t remaining, int wanted) {
    if (remaining <= 0) return 0;
    return remaining < wanted ? static_cast<int>(remaining) : wanted;
  }
};

}  // namespace tileformer
