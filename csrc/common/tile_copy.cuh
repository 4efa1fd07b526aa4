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
__device__ __forceinline__ void copy_async(uint32_t shared, const void* global, bool inside) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(inside ? 16 : 0));
}

__device__ __forceinline__ void copy_async(void* shared, const void* global, bool inside) {
  copy_async(cute::cast_smem_ptr_to_uint(shared), global, inside);
}

// Waits until every copy that the block has started has landed.
__device__ __forceinline__ void await_copies() {
  cute::cp_async_wait<0>();
  __syncthreads();
}

// Calls `copy(address, offset, inside)` for each of this thread's chunks. Their addresses are the
// first one's plus constant multiples of the pitch, which saves most of the arithmetic.
template <class Tile, int kThreads, class T, class Copy>
__device__ __forceinline__ void copy_chunks(const GlobalMatrix<T>& matrix, Copy copy) {
  const TileCoordinate own = first_chunk<Tile>(threadIdx.x);
  T* const first = matrix.from(own.row, own.column).data;
  for_each_chunk<Tile, kThreads>(
      threadIdx.x, matrix.rows, matrix.columns, [&](TileCoordinate at, int offset, bool inside) {
        copy(first + (at.row - own.row) * matrix.pitch + (at.column - own.column), offset, inside);
      });
}

// What lies beyond the matrix becomes zeros, which add nothing to a product.
template <class Tile, int kThreads, class T>
__device__ __forceinline__ void load_tile_async(T* tile, const GlobalMatrix<T>& matrix) {
  const uint32_t address = cute::cast_smem_ptr_to_uint(tile);
  copy_chunks<Tile, kThreads>(matrix, [&](const T* source, int offset, bool inside) {
    copy_async(address + offset * sizeof(T), source, inside);
  });
}

template <class Tile, int kThreads, class T>
__device__ __forceinline__ void store_tile(const T* tile, const GlobalMatrix<T>& matrix) {
  copy_chunks<Tile, kThreads>(matrix, [&](T* target, int offset, bool inside) {
    if (inside) *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(tile + offset);
  });
}

}  // namespace tileformer
