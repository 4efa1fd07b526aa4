// One warp's float32 products on the 16 x 8 x 8 TF32 atom. Each operand is split in two parts of 11
// bits, x = high + low, and
//
//   a * b = a.low * b.high + a.high * b.low + a.high * b.high      (to 2^-22 or better)
//
// A tensor core truncates its sums. So the small products go first, and after at most 16 terms the
// sum leaves it, to be rounded to nearest.
//
// The parts are scaled up, which makes them exact even for subnormal numbers. The price is at the
// other end: tiles that hold a huge or infinite element are multiplied with plain arithmetic.
#pragma once

#include "kernels/attention/portable/float32/rows.cuh"

namespace tileformer::portable::float32 {

constexpr float kPartScale = 0x1p13f;  // takes the least float32 to the least TF32
constexpr float kProductUnit = 1.f / (kPartScale * kPartScale);

// With inputs up to the first of these, over dropout's scale, and expected gradients up to the
// second, a score's gradient is under 2^66, and 16 scaled products sum to less than 2^125.
constexpr float kLargestSplitInput = 0x1p29f;
constexpr float kLargestExpectedGrad = 0x1p65f;

struct Parts {
  uint32_t high;
  uint32_t low;  // the tensor core ignores its last 13 bits, of which at most one is set
};

// Veltkamp's split: adding 2^13 x and taking it away again rounds x to 11 bits.
__device__ __forceinline__ Parts split(float x) {
  constexpr float kShift = 0x1p13f;
  const float high = fmaf(x, -kShift * kPartScale, __fmul_rn(x, (kShift + 1.f) * kPartScale));
  return {__float_as_uint(high), __float_as_uint(fmaf(x, kPartScale, -high))};
}

// A lane's kTerms summed elements in each of its kLines rows of A, or columns of B.
template <int kLines, int kTerms>
struct SplitSlice {
  Parts at[kLines][kTerms];
};

// Calls `take(i, n, side, sum)` with the scaled sums for a lane's row i and its pair in atom n.
// kSwapped exchanges the small products, so that b @ a^T is bit for bit the transpose of a @ b^T.
template <bool kSwapped, int kLaneRows, int kAtoms, int kTerms, class Take>
__device__ __forceinline__ void multiply_slices(const SplitSlice<kLaneRows, kTerms>& a,
                                                const SplitSlice<kAtoms, kTerms>& b, Take take) {
  Accumulator<8 * kLaneRows, 8 * kAtoms> sums;
#pragma unroll
  for (int product = 0; product < 3; ++product) {
    const auto left = [&](int i, int k) {
      return product == (kSwapped ? 1 : 0) ? a.at[i][k].low : a.at[i][k].high;
    };
    const auto right = [&](int n, int k) {
      return product == (kSwapped ? 0 : 1) ? b.at[n][k].low : b.at[n][k].high;
    };
#pragma unroll
    for (int k = 0; k < kTerms; k += 2) {
#pragma unroll
      for (int i = 0; i < kLaneRows; i += 2) {
#pragma unroll
        for (int n = 0; n < kAtoms; ++n) {
          const auto c = [&](int index) -> float& { return sums.atom(i / 2, n, index); };
          cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
              c(0), c(1), c(2), c(3), left(i, k), left(i + 1, k), left(i, k + 1),
              left(i + 1, k + 1), right(n, k), right(n, k + 1), c(0), c(1), c(2), c(3));
        }
      }
    }
  }
  sums.for_each([&](int i, int j, float sum) { take(i, j / 2, j % 2, sum); });
}

// Four atoms at a time hide the tensor core's latency, and more would only take registers.
__host__ __device__ constexpr int atoms_across(int rows, int available) {
  return available < 64 / rows ? available : 64 / rows;
}

// A lane's run number `run` in each of kLines rows, eight apart, of a tile.
template <class Tile, int kLines>
__device__ __forceinline__ auto read_slice(const float* tile, int first_row, int run) {
  using Own = Runs<Tile::kColumns>;
  SplitSlice<kLines, Own::kLength> slice;
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const auto values = Run<Own::kLength>::read(
        tile + Tile::offset({first_row + 8 * line, run * Own::kSpan}, Own::first(lane_index())));
#pragma unroll
    for (int k = 0; k < Own::kLength; ++k) slice.at[line][k] = split(values.at[k]);
  }
  return slice;
}

// Operand A: a warp's own tile. kInRegisters splits it once, in `load`; otherwise each product
// does so again, which frees the registers.
template <class Tile, int kRows, bool kInRegisters>
class ResidentRows {
  using Own = Runs<Tile::kColumns>;
  using Slice = SplitSlice<kRows / 8, Own::kLength>;

 public:
  __device__ __forceinline__ explicit ResidentRows(const float* tile) : tile_(tile) {}

  __device__ __forceinline__ void load() {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int run = 0; run < Own::kCount; ++run) slices_[run] = read(run);
    }
  }

  // result[m, n] = rows[m, k] @ other[n, k]^T. Only the elements that overflow take plain
  // arithmetic, so that each depends on its own two rows alone, however a pass tiles them.
  template <bool kSwapped, class Result>
  __device__ __forceinline__ void multiply_by_transpose(Result& result, const float* other,
                                                        bool has_huge) const {
    constexpr int kAtoms = atoms_across(kRows, Result::kColumns / 8);
#pragma unroll
    for (int run = 0; run < Own::kCount; ++run) {
      const Slice a = kInRegisters ? slices_[run] : read(run);
#pragma unroll
      for (int first = 0; first < Result::kColumns / 8; first += kAtoms) {
        const auto b = read_slice<Tile, kAtoms>(other, 8 * first, run);
        multiply_slices<kSwapped>(a, b, [&](int i, int n, int side, float sum) {
          float& element = result.at[i][2 * (first + n) + side];
          element = run == 0 ? __fmul_rn(sum, kProductUnit) : fmaf(sum, kProductUnit, element);
        });
      }
    }
    if (__builtin_expect(has_huge, false)) redo_overflows(result, other);
  }

 private:
  __device__ __forceinline__ Slice read(int run) const {
    return read_slice<Tile, kRows / 8>(tile_, 0, run);
  }

  template <class Result>
  __device__ __forceinline__ void redo_overflows(Result& result, const float* other) const {
    const unsigned lane = lane_index();
#pragma unroll 1
    for (int column = 0; column < Result::kLaneColumns; ++column) {
      float plain[Result::kLaneRows] = {};
#pragma unroll 1
      for (int k = 0; k < Tile::kColumns; k += kVectorFloats) {
        const auto read_row = [&](const float* tile, int row) {
          return Run<kVectorFloats>::read(tile + Tile::offset({0, k}, {row, 0}));
        };
        const auto b = read_row(other, fragment_column(lane, column));
#pragma unroll
        for (int i = 0; i < Result::kLaneRows; ++i) {
          const auto a = read_row(tile_, fragment_row(lane, i));
#pragma unroll
          for (int e = 0; e < kVectorFloats; ++e) plain[i] = fmaf(a.at[e], b.at[e], plain[i]);
        }
      }
      result.for_each([&](int i, int j, float& element) {
        element = j == column && !isfinite(element) ? plain[i] : element;
      });
    }
  }

  const float* tile_;
  Slice slices_[Own::kCount];
};

// In float64, since beside a huge operand the other's products are often subnormal.
template <class Tile, class Result, class Factors>
__device__ __forceinline__ void add_plain_product(Result& result, const Factors& factors,
                                                  const float* tile, int first_column,
                                                  float weight) {
  using Own = Runs<Result::kColumns>;
  const int own_column = Own::first(lane_index()).column;
#pragma unroll 1
  for (int slot = 0; slot < Result::kLaneColumns; ++slot) {
    const int column = first_column + slot / Own::kLength * Own::kSpan;
    double sums[Result::kLaneRows] = {};
#pragma unroll 1
    for (int k = 0; k < Factors::kColumns; ++k) {
      const double value = tile[Tile::offset({0, column}, {k, own_column}) + slot % Own::kLength];
#pragma unroll
      for (int i = 0; i < Result::kLaneRows; ++i) {
        float held = 0.f;
#pragma unroll
        for (int j = 0; j < Factors::kLaneColumns; ++j) {
          held = fragment_column(0, j) == (k & ~6) ? factors.at[i][j] : held;
        }
        sums[i] += __shfl_sync(kWholeWarp, held, k % 8 / 2, kQuadSize) * value;
      }
    }
#pragma unroll
    for (int i = 0; i < Result::kLaneRows; ++i) {
      const auto sum = static_cast<float>(sums[i] * weight);
#pragma unroll
      for (int j = 0; j < Result::kLaneColumns; ++j) result.at[i][j] += j == slot ? sum : 0.f;
    }
  }
}

template <class Tile, class Result, class Factors>
__device__ __forceinline__ void add_split_product(Result& result, const Factors& factors,
                                                  const float* tile, int first_column,
                                                  float weight) {
  using Own = SummedRows<Result::kColumns>;
  constexpr int kTerms = 4;  // a lane's share of 16
  constexpr int kAtoms = atoms_across(Result::kRows, Own::kAtoms);
  const float unit = weight * kProductUnit;
#pragma unroll
  for (int first = 0; first < Factors::kLaneColumns; first += kTerms) {
    SplitSlice<Result::kLaneRows, kTerms> a;
#pragma unroll
    for (int i = 0; i < Result::kLaneRows; ++i) {
#pragma unroll
      for (int k = 0; k < kTerms; ++k) a.at[i][k] = split(factors.at[i][first + k]);
    }
#pragma unroll
    for (int column = 0; column < Result::kColumns; column += Own::kSpan) {
      Run<Own::kAtoms> values[kTerms];
#pragma unroll
      for (int k = 0; k < kTerms; ++k) {
        const TileCoordinate base{(first + k) / 2 * 8, first_column + column};
        values[k] =
            Run<Own::kAtoms>::read(tile + Tile::offset(base, Own::first(lane_index(), k % 2)));
      }
#pragma unroll
      for (int atom = 0; atom < Own::kAtoms; atom += kAtoms) {
        SplitSlice<kAtoms, kTerms> b;
#pragma unroll
        for (int n = 0; n < kAtoms; ++n) {
#pragma unroll
          for (int k = 0; k < kTerms; ++k) b.at[n][k] = split(values[k].at[atom + n]);
        }
        multiply_slices<false>(a, b, [&](int i, int n, int side, float sum) {
          float& element = result.at[i][Own::slot(column / 8 + atom + n, side)];
          element = fmaf(sum, unit, element);
        });
      }
    }
  }
}

// result[m, n] += weight * factors[m, k] @ tile[k, first_column + n], with the result in Runs.
template <class Tile, class Result, class Factors>
__device__ __forceinline__ void add_product(Result& result, const Factors& factors,
                                            const float* tile, int first_column, float weight,
                                            bool has_huge) {
  if (__builtin_expect(has_huge, false)) {
    add_plain_product<Tile>(result, factors, tile, first_column, weight);
  } else {
    add_split_product<Tile>(result, factors, tile, first_column, weight);
  }
}

}  // namespace tileformer::portable::float32
