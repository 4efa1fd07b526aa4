// The order in which the resident blocks take the tiles of all heads. This runs on the host too.
#pragma once

#include <algorithm>

#include "common/integer.h"

namespace tileformer::hopper {

struct WorkItem {
  int head;  // counted over the batch
  int tile;
};

// Tiles of equal cost are dealt round the blocks, head by head. Otherwise a block takes the next
// item from a counter. The heads are then cut into sections that fit in L2, and within a section
// every head's tile 0, the dearest, comes first, so that the work ends on cheap tiles.
struct WorkOrder {
  int heads = 0;
  int tiles = 0;
  int blocks = 0;
  int section = 1;
  int* counter = nullptr;  // on the device, from 0

  static WorkOrder of(int heads, int tiles, int multiprocessors, int* counter,
                      int64_t bytes_a_head) {
    constexpr int64_t kSectionBytes = int64_t{32} << 20;
    const int64_t section = std::clamp<int64_t>(kSectionBytes / bytes_a_head, 1, heads);
    return {heads, tiles, std::min(heads * tiles, multiprocessors),
            counter == nullptr ? 1 : static_cast<int>(section), counter};
  }

  TILEFORMER_HOST_DEVICE int size() const { return heads * tiles; }

  TILEFORMER_HOST_DEVICE WorkItem item(unsigned index) const {
    if (counter == nullptr) {
      // Turning the tiles once a round keeps a block from always getting a head's short last tile.
      const unsigned head = index / tiles;
      return {static_cast<int>(head), static_cast<int>((index + head * tiles / blocks) % tiles)};
    }
    const int first_head = static_cast<int>(index / (section * tiles)) * section;
    const int within = static_cast<int>(index) - first_head * tiles;
    const int width = heads - first_head < section ? heads - first_head : section;
    return {first_head + within % width, within / width};
  }

#ifdef __CUDACC__
  // A block's first index is its own number.
  __device__ __forceinline__ int index_after(int index) const {
    return blocks + (counter == nullptr ? index : atomicAdd(counter, 1));
  }
#endif
};

}  // namespace tileformer::hopper
