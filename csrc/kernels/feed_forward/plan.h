// How a pass is spread over the GPU. A warpgroup holds 64 rows of the result, and the axis that is
// summed streams past it in steps of 64. Where the rows alone would leave multiprocessors idle, the
// steps are divided into shares, which different blocks take.
#pragma once

#include <algorithm>

#include "common/dtype.h"
#include "common/integer.h"

namespace tileformer::feed_forward {

constexpr int kTileSize = 64;  // in tokens and in hidden units

enum class Pass : uint8_t { kForward, kInputGradient, kWeightGradients };

struct Shape {
  DType dtype = DType::kFloat32;
  int tokens = 0;
  int width = 0;
  int hidden = 0;
};

// Kernels are built for three widths, each twice the last, and pad with zeros.
constexpr int widest(DType dtype) { return dtype == DType::kFloat32 ? 64 : 128; }

constexpr int built_width(DType dtype, int width) {
  const int most = widest(dtype);
  return width > most / 2 ? most : width > most / 4 ? most / 2 : most / 4;
}

// Matrices whose rows a warpgroup holds. `gated` is whether ReLU's gates spare it the input.
constexpr int held_matrices(Pass pass, bool gated) {
  return pass == Pass::kForward || (pass == Pass::kInputGradient && gated) ? 1 : 2;
}

constexpr int most_groups(Pass pass, bool gated) { return held_matrices(pass, gated) == 1 ? 3 : 2; }

struct BlockWork {
  int first_tile;
  int groups;  // one for each tile of rows
  int share;
  int first_step;
  int end_step;
};

struct Plan {
  int tiles = 0;
  int steps = 0;
  int groups = 1;  // in a block
  int shares = 1;

  TILEFORMER_HOST_DEVICE int blocks_a_share() const { return ceil_div(tiles, groups); }

  TILEFORMER_HOST_DEVICE BlockWork work(int block) const {
    const int first_tile = block % blocks_a_share() * groups;
    const int share = block / blocks_a_share();
    const auto start = [&](int index) {
      return steps / shares * index + std::min(index, steps % shares);
    };
    return {first_tile, std::min(groups, tiles - first_tile), share, start(share),
            start(share + 1)};
  }
};

}  // namespace tileformer::feed_forward
