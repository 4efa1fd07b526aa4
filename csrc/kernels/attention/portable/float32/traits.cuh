// The types that follow from a row of the tile table. They run on the host too.
#pragma once

#include "kernels/attention/dropout_tile.cuh"
#include "kernels/attention/portable/float32/float_tile.cuh"
#include "kernels/attention/portable/float32/tile_shapes.h"
#include "kernels/attention/portable/tile_shapes.h"

namespace tileformer::portable::float32 {

// probability = 2^((score - largest) * score_unit) * inverse_total. A logarithm in the exponent, as
// in SoftmaxStatistics, whose place this takes, would lose several of float32's bits.
struct alignas(8) RowStatistics {
  float largest;
  float inverse_total;
};

// What the backward needs per query: grad_score = prob * (grad_prob - expected_grad).
struct alignas(16) RowTerms {
  RowStatistics statistics;
  float expected_grad;  // sum(grad_out * out), which is sum(probs * grad_probs)
  float noise;          // a difference below this is only the rounding of those two sums
};

template <int kHeadSize, int kRowsOfWarp, int kWarpLimit, int kStepRows, int kSlabRows>
struct CommonTraits {
  static constexpr int kWarpRows = kRowsOfWarp;
  static constexpr int kMostThreads = kWarpLimit * kWarpSize;
  static constexpr int kStep = kStepRows;
  static constexpr int kSlab = kSlabRows;
  static_assert(kStep % kSlab == 0 && kWarpLimit * kWarpRows % kKeepWordBits == 0);

  using Tile = FloatTile<kHeadSize>;
  using Result = Accumulator<kWarpRows, kHeadSize>;  // its columns are in Runs
};

// In both passes, shared memory is a BlockStorage, and then a WarpStorage for each warp.
template <size_t kIndex, TileShape kRow = kForwardShapes[kIndex]>
struct ForwardTraits
    : CommonTraits<kRow.head_size, kRow.warp_rows, kRow.most_warps, kRow.step, kRow.slab> {
  static constexpr TileShape kShape = kRow;
  static constexpr bool kInRegisters = kRow.resident_in_registers;
  static constexpr int kBlocks = kRow.blocks_per_multiprocessor;
  // For the last keys. With large heads, that second copy of the loop is not worth its code.
  static constexpr int kLeastSlab = kRow.head_size <= 32 ? kAtomRows : kRow.slab;

  struct alignas(128) BlockStorage {
    float keys[2][kRow.step * kRow.head_size];  // two stages
    float values[2][kRow.step * kRow.head_size];
  };
  struct alignas(128) WarpStorage {
    float queries[kRow.warp_rows * kRow.head_size];
    DropoutTile<kRow.warp_rows, kRow.step> keep_bits;
  };
};

template <size_t kIndex, TileShape kRow = kBackwardShapes[kIndex]>
struct BackwardTraits
    : CommonTraits<kRow.head_size, kRow.warp_rows, kRow.most_warps, kRow.step, kRow.slab> {
  static constexpr TileShape kShape = kRow;
  static constexpr bool kInRegisters = kRow.resident_in_registers;
  static constexpr int kBlocks = kRow.blocks_per_multiprocessor;

  using ScoreTile = FloatTile<kAtomRows>;  // [keys, 16 queries]
  using GradQuery = Accumulator<kAtomRows, kRow.grad_query_columns>;

  struct alignas(128) BlockStorage {
    float queries[kRow.step * kRow.head_size];
    float grad_out[kRow.step * kRow.head_size];
    RowTerms terms[kRow.step];
    DropoutTile<kRow.step, kRow.most_warps * kRow.warp_rows> keep_bits;
  };
  struct alignas(128) WarpStorage {
    float keys[kRow.warp_rows * kRow.head_size];
    float values[kRow.warp_rows * kRow.head_size];
    float grad_scores[kRow.step / kAtomRows][kRow.warp_rows * kAtomRows];
  };
};

template <class Traits>
constexpr int shared_bytes(int warps) {
  return sizeof(typename Traits::BlockStorage) + warps * sizeof(typename Traits::WarpStorage);
}

}  // namespace tileformer::portable::float32
