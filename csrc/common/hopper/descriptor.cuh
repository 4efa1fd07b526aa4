// How wgmma is told where a SharedTile lies. TMA's and wgmma's swizzles of 32, 64 and 128 bytes are
// the tile's own for panels of 16, 32 and 64 columns. This runs on the host too.
#pragma once

#include "common/shared_tile.cuh"

namespace tileformer::hopper {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = 64;  // of a wgmma's result
constexpr int kWarpRows = 16;
constexpr int kSliceDepth = 16;  // the terms that one wgmma sums
constexpr int kSharedMemoryLimit = 227 * 1024;

// Which of a tile's axes a product sums over.
enum class Summed : uint8_t { kColumns, kRows };

// All in units of 16 bytes.
template <class Tile, Summed kSummed>
struct OperandGeometry {
  static constexpr int kEightRows = Tile::kPanel;
  static constexpr int kWholePanel = Tile::kRows * Tile::kPanel / kChunk;
  static constexpr uint64_t kLeadingOffset = kSummed == Summed::kRows ? kWholePanel : 1;
  static constexpr uint64_t kStrideOffset = kEightRows;
  static constexpr uint64_t kSwizzleMode = 4 - Tile::kSwizzleBits;
  static constexpr uint64_t kFixedBits =
      kLeadingOffset << 16 | kStrideOffset << 32 | kSwizzleMode << 62;

  // Of the operand from index `first` of its free axis, and index `k` of the summed one. The
  // hardware applies the swizzle to the addresses that it forms from this.
  TILEFORMER_HOST_DEVICE static constexpr unsigned start(unsigned first, unsigned k) {
    const unsigned row = kSummed == Summed::kRows ? k : first;
    const unsigned column = kSummed == Summed::kRows ? first : k;
    return column / Tile::kPanel * kWholePanel + row * (Tile::kPanel / kChunk) +
           column % Tile::kPanel / kChunk;
  }
};

}  // namespace tileformer::hopper
