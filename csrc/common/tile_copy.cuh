// Copies between a strided matrix in global memory and a SharedTile, by a whole block.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/shared_tile.cuh"

namespace tileformer {

// Rows are 16-byte aligned, and `columns` is a multiple of kChunk.
template <class T>
struct GlobalMatrix {
  T* data;
  int64_t pitch;
  int rows;
  int columns;

  __device__ __forceinline__ GlobalMatrix from(int row, int column = 0) const {
    return {data + row * pitch + column, pitch, rows - row, columns - column};
  }
};

// Starts a copy of 16 bytes, or of zeros; the source is not touched unless `inside`.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool inside) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*static_cast<const uint4*>(global),
                                                     *static_cast<uint4*>(shared), inside);
}

// Waits until every copy that the block has started has landed.
__device__ __forceinline__ void await_copies() {
  cute::cp_async_wait<0>();
  __syncthreads();
}

// What lies beyond the matrix becomes zeros, which add nothing to a product.
template <class Tile, int kThreads, class T>
__device__ __forceinline__ void load_tile_async(T* tile, const GlobalMatrix<T>& matrix) {
  for_each_chunk<Tile, kThreads>(
      threadIdx.x, matrix.rows, matrix.columns, [&](TileCoordinate at, int offset, bool inside) {
        copy_async(tile + offset, matrix.data + at.row * matrix.pitch + at.column, inside);
      });
}

template <class Tile, int kThreads, class T>
__device__ __forceinline__ void store_tile(const T* tile, const GlobalMatrix<T>& matrix) {
  for_each_chunk<Tile, kThreads>(
      threadIdx.x, matrix.rows, matrix.columns, [&](TileCoordinate at, int offset, bool inside) {
        if (!inside) return;
        *reinterpret_cast<uint4*>(matrix.data + at.row * matrix.pitch + at.column) =
            *reinterpret_cast<const uint4*>(tile + offset);
      });
}

}  // namespace tileformer
