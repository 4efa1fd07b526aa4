// Moving rows of floats between global memory, tiles and a warp's results. `aligned` promises that
// every row is whole 16-byte vectors; other rows move an element at a time.
#pragma once

#include "common/tile_copy.cuh"
#include "common/warp_mma.cuh"
#include "kernels/attention/portable/float32/float_tile.cuh"

namespace tileformer::portable::float32 {

using Rows = GlobalMatrix<float>;

// A vector of kLength floats, at an address that is aligned to it.
template <int kLength>
struct alignas(sizeof(float) * kLength) Run {
  float at[kLength];

  __device__ __forceinline__ static Run read(const float* source) {
    return *reinterpret_cast<const Run*>(source);
  }

  __device__ __forceinline__ void write(float* target) const {
    *reinterpret_cast<Run*>(target) = *this;
  }

  // These two take any address, with `count` > 0 elements left in its row.
  __device__ __forceinline__ static Run read(const float* source, int count, bool aligned) {
    if (aligned) return read(source);
    Run run;
#pragma unroll
    for (int e = 0; e < kLength; ++e) run.at[e] = e < count ? source[e] : 0.f;
    return run;
  }

  __device__ __forceinline__ void write(float* target, int count, bool aligned) const {
    if (aligned) return write(target);
#pragma unroll
    for (int e = 0; e < kLength; ++e) {
      if (e < count) target[e] = at[e];
    }
  }
};

// Starts a copy of kBytes, or of zeros; the source is not touched unless `inside`. With a predicate
// in place of CuTe's byte count, this is one instruction.
template <int kBytes>
__device__ __forceinline__ void start_copy(void* shared, const void* global, bool inside) {
  const uint32_t target = cute::cast_smem_ptr_to_uint(shared);
  if constexpr (kBytes == kVectorBytes) {
    asm volatile(
        "{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
        "cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(target),
        "l"(global), "r"(int{inside}));
  } else {
    asm volatile(
        "{ .reg .pred outside; setp.eq.b32 outside, %2, 0;\n"
        "cp.async.ca.shared.global [%0], [%1], %3, outside; }" ::"r"(target),
        "l"(global), "r"(int{inside}), "n"(kBytes));
  }
}

// Waits for the copies that this warp has started.
__device__ __forceinline__ void await_warp_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// A warp's share in copying the first `rows` of a tile: the bands `first`, `first + stride`, ...
template <class Tile>
struct WarpCopy {
  int first;
  int stride;
  int rows;

  // What lies beyond the matrix becomes zeros, which add nothing to a product.
  __device__ __forceinline__ void start(float* tile, const Rows& matrix, bool aligned) const {
    for_each_band([&](int row) {
      float* const band = tile + row * Tile::kColumns;
      const Rows rest = matrix.from(row);
      const auto copy = [&](auto length, TileCoordinate at, int offset) {
        start_copy<length * sizeof(float)>(band + offset, rest.from(at.row, at.column).data,
                                           at.row < rest.rows && at.column < rest.columns);
      };
      if (__builtin_expect(aligned, true)) {
        return RowBand<Tile>::for_each_vector(lane_index(), [&](TileCoordinate at, int offset) {
          copy(std::integral_constant<int, kVectorFloats>{}, at, offset);
        });
      }
#pragma unroll 1
      for (unsigned index = lane_index(); index < RowBand<Tile>::kSize; index += kWarpSize) {
        const TileCoordinate at{static_cast<int>(index / Tile::kColumns),
                                static_cast<int>(index % Tile::kColumns)};
        copy(std::integral_constant<int, 1>{}, at, Tile::offset({0, at.column}, {at.row, 0}));
      }
    });
  }

  // Once they have landed in two tiles, the largest magnitude in this lane's part of the bands.
  __device__ __forceinline__ float largest(const float* tile, const float* other) const {
    float largest = 0.f;
    for_each_band([&](int row) {
#pragma unroll
      for (int offset = 0; offset < RowBand<Tile>::kSize; offset += kWarpSize * kVectorFloats) {
        const int own = row * Tile::kColumns + offset + lane_index() * kVectorFloats;
        largest = fmaxf(largest, fmaxf(largest_of(tile + own), largest_of(other + own)));
      }
    });
    return largest;
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_band(Visit visit) const {
#pragma unroll 1
    for (int row = first * RowBand<Tile>::kRows; row < rows; row += stride * RowBand<Tile>::kRows) {
      visit(row);
    }
  }

  __device__ __forceinline__ static float largest_of(const float* vector) {
    const auto [at] = Run<kVectorFloats>::read(vector);
    return fmaxf(fmaxf(fabsf(at[0]), fabsf(at[1])), fmaxf(fabsf(at[2]), fabsf(at[3])));
  }
};

// Calls `visit(values, address, count)` for each of a lane's runs that lies in `target`. The
// lane's row i is `first_row + i * kRowStep`.
template <int kRowStep, class Result, class Visit>
__device__ __forceinline__ void for_each_run(Result& result, const Rows& target, int first_row,
                                             Visit visit) {
  using Own = Runs<Result::kColumns>;
  const Rows own = target.from(first_row, Own::first(lane_index()).column);
#pragma unroll
  for (int i = 0; i < Result::kLaneRows; ++i) {
#pragma unroll
    for (int run = 0; run < Own::kCount; ++run) {
      const Rows rest = own.from(i * kRowStep, run * Own::kSpan);
      if (rest.rows > 0 && rest.columns > 0) {
        visit(&result.at[i][run * Own::kLength], rest.data, rest.columns);
      }
    }
  }
}

// Stores a warp's rows, or adds them to what `target` holds.
template <class Result>
__device__ __forceinline__ void store_rows(Result& result, const Rows& target, bool aligned,
                                           bool adds) {
  constexpr int kLength = Runs<Result::kColumns>::kLength;
  const auto store = [&](bool whole, bool reads) {
    for_each_run<8>(result, target, fragment_row(lane_index(), 0),
                    [&](const float* values, float* address, int count) {
                      auto run = reads ? Run<kLength>::read(address, count, whole) : Run<kLength>{};
#pragma unroll
                      for (int e = 0; e < kLength; ++e)
                        run.at[e] = reads ? run.at[e] + values[e] : values[e];
                      run.write(address, count, whole);
                    });
  };
  if (!aligned) return store(false, adds);
  adds ? store(true, true) : store(true, false);
}

}  // namespace tileformer::portable::float32
