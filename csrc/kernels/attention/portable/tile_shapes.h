// The one table of the portable kernels' tile sizes.
//
// In all three kernels a block owns some rows (queries, or keys for the key gradient), keeps their
// operands resident, and streams the other axis past them a step at a time. Each warp owns its
// own rows.
#pragma once

#include <array>

#include "common/integer.h"

namespace tileformer::portable {

constexpr std::array kHeadSizes = {16, 32, 64, 96, 128, 256};  // others are padded to the next
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSharedMemoryLimit = 99 * 1024;  // of compute capabilities 8.6, 8.9 and 12.0

enum class Pass : uint8_t { kForward, kQueryGradient, kKeyGradient };

// Which resident operands a warp keeps in registers. Values that are kept alone need no tile.
enum class Kept : uint8_t { kNothing, kValues, kAll };

struct TileShape {
  int warp_rows;
  int step;
  Kept in_registers;
  int blocks_per_multiprocessor;  // sets the register budget
  int column_splits = 1;          // blocks that share the output columns, to fit in registers

  constexpr int rows() const { return kWarps * warp_rows; }
};

constexpr TileShape tile_shape(Pass pass, int head_size) {
  if (pass == Pass::kForward) {
    if (head_size <= 16) return {32, 64, Kept::kAll, 3};
    if (head_size <= 32) return {32, 32, Kept::kAll, 3};
    if (head_size <= 64) return {32, 128, Kept::kNothing, 2};
    if (head_size <= 128) return {32, 64, Kept::kNothing, 2};
    return {16, 64, Kept::kNothing, 2};
  }
  if (pass == Pass::kQueryGradient) {
    if (head_size <= 32) return {32, 32, Kept::kAll, 3};
    if (head_size <= 64) return {32, 32, Kept::kAll, 2};
    if (head_size <= 128) return {16, 32, Kept::kAll, 2};
    return {16, 16, Kept::kNothing, 2};
  }
  if (head_size <= 32) return {32, 32, Kept::kAll, 2};
  if (head_size <= 64) return {32, 32, Kept::kNothing, 2};
  if (head_size <= 128) return {16, 32, Kept::kValues, 2};
  return {16, 16, Kept::kValues, 2, 2};
}

}  // namespace tileformer::portable
