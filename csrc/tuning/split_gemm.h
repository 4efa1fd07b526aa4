// How a float32 GEMM is best divided among the split kernel's blocks, and whether that beats
// cuBLAS. The estimates are in microseconds, and are fitted to an H100.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/split_gemm/hopper/split_gemm.h"

namespace tileformer::tuning {

inline double split_gemm_time(const hopper::SplitShape& s, int multiprocessors) {
  const int64_t blocks = int64_t{s.row_tiles()} * s.column_tiles() * s.shares;
  const double run = s.tile_columns == 64 ? 1.15 : 1.85;
  const double block = ceil_div(s.runs(), s.shares) * run + 1.8;
  const double splitting = 1 + 10.0 * s.n * s.k / 3e6;
  const double adding = s.shares == 1 ? 0 : 1.5 + (s.shares + 1.0) * s.m * s.n / 1e6;
  return 3 + splitting + static_cast<double>(ceil_div(blocks, multiprocessors)) * block + adding;
}

// The constant includes what a call costs the host beyond our launches, which is what bounds a
// small model.
inline double cublas_float32_time(int m, int n, int k) { return 12 + 2.0 * m * n * k / 42e6; }

// Absent where cuBLAS is faster.
inline std::optional<hopper::SplitShape> fastest_split(int m, int n, int k, int multiprocessors) {
  constexpr int kMostRounds = 3;  // that are worth filling with shares
  std::optional<hopper::SplitShape> fastest;
  double shortest = cublas_float32_time(m, n, k);
  for (const int tile_columns : {128, 64}) {
    hopper::SplitShape shape{m, n, k, tile_columns};
    const int64_t tiles = int64_t{shape.row_tiles()} * shape.column_tiles();
    for (int64_t rounds = 0; rounds <= kMostRounds; ++rounds) {
      shape.shares =
          static_cast<int>(std::clamp<int64_t>(rounds * multiprocessors / tiles, 1, shape.runs()));
      const double time = split_gemm_time(shape, multiprocessors);
      if (time < shortest) shortest = time, fastest = shape;
    }
  }
  return fastest;
}

}  // namespace tileformer::tuning
