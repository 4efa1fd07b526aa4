// Loading tiles of a HeadTensor by TMA, with zeros past the end of a sequence.
//
// TMA fills in zeros only past the end of an axis. So for packed tokens the rows' axis is a window
// of fixed length, which the last axis slides until it ends where the sequence does. One more axis
// takes the window's length off the address, through a 64-bit overflow. The map's own address
// cannot be lowered instead: TMA faults if that is not mapped.
#pragma once

#include "common/hopper/tma.cuh"
#include "kernels/attention/attention.h"

namespace tileformer::hopper {

constexpr int kWindow = 1 << 30;
constexpr int64_t kOverflowStride = int64_t{1} << 33;  // kWindow of these are 2^64 bytes

template <class Tile>
CUtensorMap head_map(const AttentionParams& p, const HeadTensor& tensor, const SequenceAxis& axis,
                     int heads, int size) {
  const int64_t row = tensor.row_stride;
  TensorAxis rows{axis.length, row}, overflow{1, row}, last{p.batch, tensor.batch_stride};
  if (axis.starts != nullptr) {
    rows.size = kWindow;
    overflow = {kWindow + 1, kOverflowStride - row};
    last = {axis.packed_rows + 1, row};
  }
  return tensor_map(tensor.data, size, {rows, {heads, tensor.head_stride}, overflow, last},
                    Tile::kRows, Tile::kPanel);
}

struct HeadPlace {
  int row, head, overflow, last;
};

__device__ __forceinline__ HeadPlace place_of(const SequenceAxis& axis, int batch, int head,
                                              int position) {
  if (axis.starts == nullptr) return {position, head, 0, batch};
  const int end = axis.starts[batch + 1];
  return {kWindow - (end - axis.starts[batch]) + position, head, kWindow, end};
}

template <class Tile, class T>
__device__ __forceinline__ void load_tile(T* tile, const CUtensorMap& map, HeadPlace at,
                                          Barrier& landed, uint64_t caching = kOrdinaryCaching) {
#pragma unroll
  for (int column = 0; column < Tile::kColumns; column += Tile::kPanel) {
    cute::SM90_TMA_LOAD_5D::copy(&map, landed.word(), caching, tile + column * Tile::kRows, column,
                                 at.row, at.head, at.overflow, at.last);
  }
}

}  // namespace tileformer::hopper
