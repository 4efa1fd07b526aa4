// From a warp's accumulator straight to global memory, in 16-byte stores.
#pragma once

#include "common/tile_copy.cuh"
#include "common/warp_mma.cuh"

namespace tileformer {

// Afterwards, lane q's word w is what lane w's word q was.
__device__ __forceinline__ void transpose_over_quad(uint32_t (&words)[kQuadSize]) {
#pragma unroll
  for (int distance = 1; distance < kQuadSize; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < kQuadSize; ++low) {
      if (low & distance) continue;
      uint32_t& first = words[low];
      uint32_t& second = words[low + distance];
      const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? first : second, distance);
      first = upper ? received : first;
      second = upper ? second : received;
    }
  }
}

// A quad holds each 8-column chunk of its rows as four pairs. It trades them, four chunks at a
// time, so that each lane has one whole chunk. `target` starts at the warp's first row.
template <class T, class Result>
__device__ __forceinline__ void store_fragments(const Result& result, float factor,
                                                const GlobalMatrix<T>& target) {
  constexpr int kChunksPerRow = Result::kColumns / kChunk;
  const unsigned lane = lane_index();
  const TileCoordinate origin = traded_chunk<kChunksPerRow>(lane, 0);
  T* const own = target.data + origin.row * target.pitch + origin.column;
#pragma unroll
  for (int first = 0; first < Result::kLaneRows * kChunksPerRow; first += kQuadSize) {
    uint32_t words[kQuadSize];
#pragma unroll
    for (int w = 0; w < kQuadSize; ++w) {
      const float* pair = &result.at[(first + w) / kChunksPerRow][(first + w) % kChunksPerRow * 2];
      words[w] = pack_pair<T>(pair[0] * factor, pair[1] * factor);
    }
    transpose_over_quad(words);
    const TileCoordinate at = traded_chunk<kChunksPerRow>(lane, first);
    store_global_if(at.row < target.rows && at.column < target.columns,
                    own + (at.row - origin.row) * target.pitch + (at.column - origin.column),
                    words);
  }
}

}  // namespace tileformer
