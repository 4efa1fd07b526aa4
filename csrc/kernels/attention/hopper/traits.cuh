// The tiles that follow from a row of the table. They run on the host too.
#pragma once

#include "common/hopper/descriptor.cuh"
#include "kernels/attention/hopper/tile_shapes.h"

namespace tileformer::hopper {

template <int kHeadSize>
struct ForwardTraits {
  static constexpr int kSize = kHeadSize;
  static constexpr ForwardShape kShape = forward_shape(kHeadSize);
  using QueryTile = SharedTile<kGroupRows, kHeadSize>;  // one warpgroup's
  using KeyTile = SharedTile<kKeyTile, kHeadSize>;
};

template <int kHeadSize>
struct BackwardTraits {
  static constexpr int kSize = kHeadSize;
  static constexpr BackwardShape kShape = backward_shape(kHeadSize);
  using QueryTile = SharedTile<BackwardShape::kQueryTile, kHeadSize>;
  using KeyTile = SharedTile<kKeyTile, kHeadSize>;
  using ScoreTile = SharedTile<kKeyTile, BackwardShape::kQueryTile>;
};

}  // namespace tileformer::hopper
