// The types that follow from a row of the tile table. They run on the host too.
#pragma once

#include "common/fragments.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/dropout_tile.cuh"
#include "kernels/attention/portable/tile_shapes.h"

namespace tileformer::portable {

template <Pass kPass, int kHeadSize>
struct Traits {
  static constexpr TileShape kShape = tile_shape(kPass, kHeadSize);
  static constexpr int kRows = kShape.rows();
  static constexpr int kWarpRows = kShape.warp_rows;
  static constexpr int kStep = kShape.step;
  static constexpr int kSplits = kShape.column_splits;
  static constexpr int kBlocks = kShape.blocks_per_multiprocessor;
  static constexpr Kept kKept = kShape.in_registers;
  static constexpr bool kTransposed = kPass == Pass::kKeyGradient;
  // The forward fetches keys during one product, and values during the other.
  static constexpr int kStages = kPass == Pass::kForward ? 1 : 2;
  static constexpr int kResidentTiles = kPass == Pass::kForward || kKept == Kept::kValues ? 1 : 2;
  static_assert(kKeepWordBits % kWarpRows == 0);

  using ResidentTile = SharedTile<kRows, kHeadSize>;
  using StreamedTile = SharedTile<kStep, kHeadSize>;
  using ResultTile = SharedTile<kRows, kHeadSize / kSplits>;
  using ScoreTile = SharedTile<kRows, kStep>;
  using Scores = Accumulator<kWarpRows, kStep>;
  using Result = Accumulator<kWarpRows, ResultTile::kColumns>;
  using KeepBits = DropoutTile<kTransposed ? kStep : kRows, kTransposed ? kRows : kStep>;
  static_assert(ResultTile::kColumns % StreamedTile::kPanel == 0);

  // The resident tiles also stage the results on their way out.
  template <class T>
  struct alignas(128) Storage {
    T resident[kResidentTiles][ResidentTile::kSize];
    T streamed[kStages][2][StreamedTile::kSize];
    T grad_scores[kStages][kTransposed ? ScoreTile::kSize : kChunk];
    KeepBits keep_bits[kStages];
    QueryTerms query_terms[kStages][kTransposed ? kStep : 1];
  };
  static_assert(sizeof(Storage<uint16_t>) <= kSharedMemoryLimit);
};

}  // namespace tileformer::portable
