// The tiles that follow from a row of the table. They run on the host too.
#pragma once

#include "common/hopper/descriptor.cuh"
#include "kernels/attention/hopper/tile_shapes.h"

namespace tileformer::hopper {

template <int kHeadSize, bool kIsLong>
struct ForwardTraits {
  static constexpr int kSize = kHeadSize;
  static constexpr ForwardShape kShape = forward_shape(kHeadSize, kIsLong);
  static constexpr Pace kPace = kShape.pace;
  static constexpr int kGroups = kShape.groups;
  static constexpr int kKeyTile = kShape.key_tile;
  using QueryTile = SharedTile<kGroupRows, kHeadSize>;  // one warpgroup's
  using KeyTile = SharedTile<kKeyTile, kHeadSize>;
};

template <int kHeadSize, bool kIsLong = false>
struct BackwardTraits {
  static constexpr bool kHasRuns = kIsLong;  // see ForwardShape
  static constexpr int kSize = kHeadSize;
  static constexpr BackwardShape kShape = backward_shape(kHeadSize);
  static constexpr int kKeyTile = kShape.key_tile;
  static constexpr bool kIsWide = kKeyTile == kGroupRows;
  using QueryTile = SharedTile<BackwardShape::kQueryTile, kHeadSize>;
  using KeyTile = SharedTile<kKeyTile, kHeadSize>;
  using ScoreTile = SharedTile<kKeyTile, BackwardShape::kQueryTile>;
};

}  // namespace tileformer::hopper
