// The order in which the resident blocks take the tiles of all heads. This runs on the host too.
#pragma once

#include <algorithm>

#include "common/divisor.h"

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
  Divisor tiles;
  Divisor blocks;
  Divisor section;  // in heads
  Divisor last_section;
  int* counter = nullptr;   // on the device, from 0
  bool items_wait = false;  // for the same head's earlier tiles; it needs a counter

  static WorkOrder of(int heads, int tiles, int multiprocessors, int* counter,
                      int64_t bytes_a_head) {
    constexpr int64_t kSectionBytes = int64_t{32} << 20;
    const int section =
        static_cast<int>(std::clamp<int64_t>(kSectionBytes / bytes_a_head, 1, heads));
    return {heads,
            Divisor(tiles),
            Divisor(std::min(heads * tiles, multiprocessors)),
            Divisor(section),
            Divisor((heads - 1) % section + 1),
            counter};
  }

  TILEFORMER_HOST_DEVICE int size() const { return heads * tiles.value(); }

  TILEFORMER_HOST_DEVICE WorkItem item(int index) const {
    const int head = tiles.quotient(index);
    // Turning the tiles once a round keeps a block from always getting a head's short last tile.
    if (counter == nullptr)
      return {head, tiles.remainder(index + blocks.quotient(head * tiles.value()))};
    const int first_head = head - section.remainder(head),
              within = index - first_head * tiles.value();
    const Divisor& width = first_head + section.value() < heads ? section : last_section;
    return {first_head + width.remainder(within), width.quotient(within)};
  }

#ifdef __CUDACC__
  // Where an item waits for earlier ones, those must all belong to blocks that are running.
  __device__ __forceinline__ int first_index() const {
    return items_wait ? atomicAdd(counter, 1) : blockIdx.x;
  }

  __device__ __forceinline__ int index_after(int index) const {
    return (items_wait ? 0 : blocks.value()) + (counter == nullptr ? index : atomicAdd(counter, 1));
  }
#endif
};

}  // namespace tileformer::hopper
