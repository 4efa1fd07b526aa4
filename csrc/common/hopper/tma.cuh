// Copies from global to shared memory by TMA. One thread starts each, and a barrier counts it in.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/hopper/ring.cuh"
#include "common/hopper/tensor_map.h"
#include "common/shared_tile.cuh"

namespace tileformer::hopper {

constexpr auto kOrdinaryCaching = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEvictFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

template <class Tile>
constexpr int kTileBytes = Tile::kSize * sizeof(uint16_t);

// Of a contiguous matrix.
template <class Tile>
CUtensorMap matrix_map(const void* data, int64_t rows, int64_t columns) {
  return tensor_map(data, columns, {{rows, columns}}, Tile::kRows, Tile::kPanel);
}

template <class Tile, class T>
__device__ __forceinline__ void load_tile(T* tile, const CUtensorMap& map, TileCoordinate at,
                                          Barrier& landed) {
#pragma unroll
  for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
    cute::SM90_TMA_LOAD_2D::copy(&map, landed.word(), kOrdinaryCaching, tile + column * Tile::kRows,
                                 at.column + column, at.row);
  }
}

// One box, to the same place in every block of the cluster, and counted on each block's barrier.
template <int kClusterSize>
__device__ __forceinline__ void broadcast_box(void* box, const CUtensorMap& map, TileCoordinate at,
                                              Barrier& landed) {
  cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, landed.word(), (1 << kClusterSize) - 1,
                                         kOrdinaryCaching, box, at.column, at.row);
}

template <class Object>
__device__ __forceinline__ void load_object(Object& shared, const Object& global, Barrier& landed) {
  cute::SM90_BULK_COPY_G2S::copy(&global, landed.word(), &shared, sizeof(Object));
}

}  // namespace tileformer::hopper
