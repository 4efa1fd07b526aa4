// A tile of an operand in shared memory, as tensor cores take it: one 16-bit tile, or for float32
// three tiles of bfloat16 parts. TMA brings it where it can; the rest goes through registers.
#pragma once

#include "common/hopper/group_mma.cuh"
#include "common/hopper/tma.cuh"
#include "common/split.cuh"
#include "kernels/feed_forward/hopper/tiles.cuh"

namespace tileformer::feed_forward {

using hopper::kGroupThreads;
using hopper::Summed;

template <class T>
constexpr bool kSplit = std::is_same_v<T, float>;
template <class T>
constexpr int kParts = kSplit<T> ? kSplitParts : 1;
template <class T>
using Part = std::conditional_t<kSplit<T>, __nv_bfloat16, T>;

// A contiguous matrix in global memory.
struct Source {
  CUtensorMap map;  // for 16-bit types, if the rows are whole chunks
  const void* data;
  int rows;
  int columns;

  TILEFORMER_HOST_DEVICE bool whole_chunks() const { return columns % kChunk == 0; }
};

template <class T, class Tile>
struct alignas(1024) SharedParts {
  static constexpr int kArrivals = kSplit<T> ? 0 : 1;  // that `load` makes

  Part<T> parts[kParts<T>][Tile::kSize];

  static Source source(const void* data, int rows, int columns) {
    Source source{{}, data, rows, columns};
    if (!kSplit<T> && data != nullptr && source.whole_chunks()) {
      source.map = hopper::matrix_map<Tile>(data, rows, columns);
    }
    return source;
  }

  template <Summed kSummed>
  __device__ __forceinline__ auto operand(int part) const {
    return hopper::SharedOperand<Part<T>, Tile, kSummed>(parts[part]);
  }

  // By a warpgroup, with zeros beyond the matrix. Each thread must then arrive at `landed`.
  template <bool kNudged>
  __device__ __forceinline__ void load(const Source& source, TileCoordinate corner,
                                       hopper::Barrier& landed) {
    const bool whole = source.whole_chunks();
    if constexpr (kSplit<T>) {
      whole ? load_through_registers<true, kNudged>(source, corner)
            : load_through_registers<false, kNudged>(source, corner);
    } else {
      if (threadIdx.x % kGroupThreads == 0) {
        landed.arrive_expecting(whole ? hopper::kTileBytes<Tile> : 0);
        if (whole) hopper::load_tile<Tile>(parts[0], source.map, corner, landed);
      }
      if (!whole) load_through_registers<false, kNudged>(source, corner);
    }
  }

 private:
  template <bool kWhole, bool kNudged>
  __device__ __forceinline__ void load_through_registers(const Source& source,
                                                         TileCoordinate corner) {
    const int columns = source.columns - corner.column;
    const auto visit_chunks = [&](auto visit) {
      for_each_chunk<Tile, kGroupThreads>(threadIdx.x % kGroupThreads, source.rows - corner.row,
                                          columns, visit);
    };
    const T* first =
        static_cast<const T*>(source.data) + int64_t{corner.row} * source.columns + corner.column;
    Pack<T> packs[Tile::kSize / kChunk / kGroupThreads];
    Pack<T>* next = packs;
    visit_chunks([&](TileCoordinate at, int, bool inside) {
      const int count = kWhole ? kChunk : min(columns - at.column, kChunk);
      *next++ = Pack<T>::template load<kWhole>(first + int64_t{at.row} * source.columns + at.column,
                                               inside ? count : 0);
    });
    next = packs;
    visit_chunks([&](TileCoordinate, int offset, bool) { store<kNudged>(*next++, offset); });
    hopper::fence_for_async_proxy();
  }

  template <bool kNudged>
  __device__ __forceinline__ void store(const Pack<T>& pack, int offset) {
    if constexpr (kSplit<T>) {
      uint32_t words[kChunk / 2][kSplitParts];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i)
        split_pair<kNudged>(pack[2 * i], pack[2 * i + 1], words[i]);
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) {
        *reinterpret_cast<uint4*>(parts[part] + offset) = {words[0][part], words[1][part],
                                                           words[2][part], words[3][part]};
      }
    } else {
      pack.template store<true>(parts[0] + offset, kPackSize);
    }
  }
};

}  // namespace tileformer::feed_forward
