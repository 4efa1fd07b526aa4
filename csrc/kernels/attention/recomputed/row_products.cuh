// result += a @ b^T for a square tile and rows of any width, by a block of four warps. The rows
// pass through shared memory a panel at a time.
#pragma once

#include "common/tile_copy.cuh"
#include "common/warp_mma.cuh"
#include "kernels/attention/portable/float32/products.cuh"
#include "kernels/attention/recomputed/recomputed.h"

namespace tileformer {

constexpr int kScoreSumWarps = 4;
constexpr int kScoreSumThreads = kScoreSumWarps * kWarpSize;
using WarpScores = Accumulator<kScoreSumTile / kScoreSumWarps, kScoreSumTile>;

template <class T>
class PanelPair {
  using Tile = SharedTile<kScoreSumTile, 64>;

 public:
  static constexpr int kColumns = Tile::kColumns;

  __device__ __forceinline__ void fetch(const GlobalMatrix<T>& a, const GlobalMatrix<T>& b) {
    load_tile_async<Tile, kScoreSumThreads>(a_, a);
    load_tile_async<Tile, kScoreSumThreads>(b_, b);
  }

  __device__ __forceinline__ void add_product(WarpScores& result, int warp_row) const {
    multiply_by_transpose<Tile>(result,
                                TileOperand<T, Tile, WarpScores::kRows, false>(a_, warp_row), b_);
  }

 private:
  alignas(128) T a_[Tile::kSize];
  T b_[Tile::kSize];
};

// Sixteen terms at a time, as in the forward, whose very scores these must be: beside its
// statistics, another rounding of them would show. Rows need no alignment.
template <>
class PanelPair<float> {
  using Tile = portable::float32::FloatTile<16>;
  static constexpr int kTiles = 2;

 public:
  static constexpr int kColumns = kTiles * Tile::kColumns;

  __device__ __forceinline__ void fetch(const GlobalMatrix<float>& a,
                                        const GlobalMatrix<float>& b) {
    const auto copy = [](float* tile, const GlobalMatrix<float>& rows) {
      const bool aligned = vector_aligned(rows.data) && (rows.pitch | rows.columns) % 4 == 0;
      portable::float32::WarpCopy<Tile>{warp_index(), kScoreSumWarps, kScoreSumTile}.start(
          tile, rows, aligned);
    };
#pragma unroll 1
    for (int t = 0; t < kTiles; ++t)
      copy(a_[t], a.from(0, t * Tile::kColumns)), copy(b_[t], b.from(0, t * Tile::kColumns));
  }

  __device__ __forceinline__ void add_product(WarpScores& result, int warp_row) const {
#pragma unroll 1
    for (int t = 0; t < kTiles; ++t) {
      const portable::float32::ResidentRows<Tile, WarpScores::kRows, false> rows(
          a_[t] + warp_row * Tile::kColumns);
      WarpScores part;
#pragma unroll 1
      for (bool has_huge = false;; has_huge = true) {
        rows.multiply_by_transpose<false>(part, b_[t], has_huge);
        float size = 0.f;
        part.for_each([&](int, int, float& sum) { size += fabsf(sum); });
        if (has_huge || __all_sync(kWholeWarp, isfinite(size))) break;
      }
      result.for_each([&](int i, int j, float& sum) { sum += part.at[i][j]; });
    }
  }

 private:
  alignas(128) float a_[kTiles][kScoreSumTile * Tile::kColumns];
  float b_[kTiles][kScoreSumTile * Tile::kColumns];
};

}  // namespace tileformer
