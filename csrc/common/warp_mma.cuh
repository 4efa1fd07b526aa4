// One warp's matrix products on CuTe's 16 x 8 x 16 mma.sync atom, fed by ldmatrix.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/fragments.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"

namespace tileformer {

template <class T>
using MmaAtom = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                   cute::SM80_16x8x16_F32BF16BF16F32_TN>;

template <class Ldmatrix, class T>
__device__ __forceinline__ void load_matrices(const T* row, uint32_t& first, uint32_t& second,
                                              uint32_t& third, uint32_t& fourth) {
  Ldmatrix::copy(*reinterpret_cast<const cute::uint128_t*>(row), first, second, third, fourth);
}

// Reads a shared tile in blocks of 16 x 16, from `start` on. kIsTransposed is for a tile whose rows
// are summed, and kGoesDown says which of a block's matrices is second: see matrices_down_first.
template <class Tile, bool kIsTransposed, bool kGoesDown>
class BlockReader {
 public:
  template <class T>
  __device__ __forceinline__ explicit BlockReader(const T* tile, TileCoordinate start = {})
      : first_(cute::cast_smem_ptr_to_uint(
            tile + Tile::offset(start, kGoesDown ? matrices_down_first(lane_index())
                                                 : matrices_across_first(lane_index())))) {}

  __device__ __forceinline__ void read(TileCoordinate at, uint32_t& a, uint32_t& b, uint32_t& c,
                                       uint32_t& d) const {
    if constexpr (kIsTransposed) {
      asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(Tile::moved(first_, at)));
    } else {
      asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                   : "r"(Tile::moved(first_, at)));
    }
  }

 private:
  uint32_t first_;
};

// Operand A: kRows rows of a shared tile. kInRegisters reads them once, in `load`; otherwise each
// product reads them again, which frees the registers.
template <class T, class Tile, int kRows, bool kInRegisters>
class TileOperand {
 public:
  __device__ __forceinline__ TileOperand(const T* tile, int first_row)
      : rows_(tile, {first_row, 0}) {}

  __device__ __forceinline__ void load() {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int k = 0; k < Tile::kColumns; k += 16) slices_[k / 16] = read(k);
    }
  }

  __device__ __forceinline__ OperandSlice<kRows> slice(int k) const {
    return kInRegisters ? slices_[k / 16] : read(k);
  }

 private:
  __device__ __forceinline__ OperandSlice<kRows> read(int k) const {
    OperandSlice<kRows> a;
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) {
      rows_.read({16 * m, k}, a.atom(m, 0), a.atom(m, 1), a.atom(m, 2), a.atom(m, 3));
    }
    return a;
  }

  BlockReader<Tile, false, true> rows_;
  OperandSlice<kRows> slices_[Tile::kColumns / 16];
};

// result[:, n : n + 16] += a @ b, where b holds two atoms side by side.
template <class T, class Result>
__device__ __forceinline__ void multiply_block(Result& result, int n,
                                               OperandSlice<Result::kRows>& a,
                                               const uint32_t (&b)[4]) {
#pragma unroll
  for (int m = 0; m < Result::kRows / 16; ++m) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto c = [&](int index) -> float& { return result.atom(m, n / 8 + side, index); };
      MmaAtom<T>::fma(c(0), c(1), c(2), c(3), a.atom(m, 0), a.atom(m, 1), a.atom(m, 2),
                      a.atom(m, 3), b[2 * side], b[2 * side + 1], c(0), c(1), c(2), c(3));
    }
  }
}

// result[m, n] += a[m, k] @ tile[n, k]^T
template <class Tile, class Result, class Operand, class T>
__device__ __forceinline__ void multiply_by_transpose(Result& result, const Operand& operand,
                                                      const T* tile) {
  const BlockReader<Tile, false, false> right(tile);
#pragma unroll
  for (int k = 0; k < Tile::kColumns; k += 16) {
    auto a = operand.slice(k);
#pragma unroll
    for (int n = 0; n < Result::kColumns; n += 16) {
      uint32_t b[4];
      right.read({n, k}, b[0], b[1], b[2], b[3]);
      multiply_block<T>(result, n, a, b);
    }
  }
}

// result[m, n] += factors[m, k] @ tile[k, n], with the factors rounded to T.
template <class Tile, class Result, class Factors, class T>
__device__ __forceinline__ void multiply(Result& result, const Factors& factors, const T* tile) {
  const BlockReader<Tile, true, true> right(tile);
#pragma unroll
  for (int k = 0; k < Factors::kColumns; k += 16) {
    OperandSlice<Result::kRows> a;
#pragma unroll
    for (int i = 0; i < Factors::kLaneRows; ++i) {
      const float* four = &factors.at[i][k / 4];
      a.pairs[i][0] = pack_pair<T>(four[0], four[1]);
      a.pairs[i][1] = pack_pair<T>(four[2], four[3]);
    }
#pragma unroll
    for (int n = 0; n < Result::kColumns; n += 16) {
      uint32_t b[4];
      right.read({k, n}, b[0], b[1], b[2], b[3]);
      multiply_block<T>(result, n, a, b);
    }
  }
}

// result[m, n] += factors[k, m]^T @ tile[k, first_column + n], where that column is a multiple of
// the result's width.
template <class FactorTile, class Tile, class Result, class T>
__device__ __forceinline__ void multiply_transposed(Result& result, const T* factors, const T* tile,
                                                    int first_column) {
  const BlockReader<FactorTile, true, false> left(factors);
  const BlockReader<Tile, true, true> right(tile, {0, first_column});
#pragma unroll
  for (int k = 0; k < Tile::kRows; k += 16) {
    OperandSlice<Result::kRows> a;
#pragma unroll
    for (int m = 0; m < Result::kRows / 16; ++m)
      left.read({k, 16 * m}, a.atom(m, 0), a.atom(m, 1), a.atom(m, 2), a.atom(m, 3));
#pragma unroll
    for (int n = 0; n < Result::kColumns; n += 16) {
      uint32_t b[4];
      right.read({k, n}, b[0], b[1], b[2], b[3]);
      multiply_block<T>(result, n, a, b);
    }
  }
}

// Rounds a warp's result to T, and writes it to its rows of a shared tile.
template <class Tile, class Result, class T>
__device__ __forceinline__ void store_accumulator(T* tile, int first_row, const Result& result) {
#pragma unroll
  for (int i = 0; i < Result::kLaneRows; ++i) {
#pragma unroll
    for (int pair = 0; pair < Result::kLaneColumns / 2; ++pair) {
      const int offset = fragment_pair_offset<Tile>(first_row, lane_index(), i, pair);
      *reinterpret_cast<uint32_t*>(tile + offset) =
          pack_pair<T>(result.at[i][2 * pair], result.at[i][2 * pair + 1]);
    }
  }
}

}  // namespace tileformer
