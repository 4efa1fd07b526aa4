// What the split GEMM does with a lane's sums, straight from its registers.
#include "common/activation.cuh"
#include "kernels/split_gemm/hopper/kernel.cuh"

namespace tileformer::hopper {
namespace {

// Calls `visit(four, offset)` for each four of a lane's values that lie inside an [m, n] matrix.
// With a `pitch` of 0, both rows are the one row of a vector.
template <class Values, class Visit>
__device__ __forceinline__ void for_each_four(Values& values, const LanePlace& place, int pitch,
                                              Visit visit) {
#pragma unroll
  for (int i = 0; i < Values::kLaneRows; ++i) {
    const int64_t first = int64_t{place.row(i)} * pitch + place.column(0);
    const int columns_left = place.row(i) < place.shape.m ? place.shape.n - place.column(0) : 0;
#pragma unroll
    for (int j = 0; j < Values::kLaneColumns; j += kLaneColumnsTogether) {
      const int column = split_column(0, j);
      visit(&values.at[i][j], first + column, column < columns_left);
    }
  }
}

// Zeros outside the matrix.
template <class Values>
__device__ __forceinline__ Values load(const float* matrix, const LanePlace& place, int pitch) {
  Values values;
  for_each_four(values, place, pitch, [&](float* four, int64_t offset, bool inside) {
    const float4 loaded = inside ? *reinterpret_cast<const float4*>(matrix + offset) : float4{};
    four[0] = loaded.x, four[1] = loaded.y, four[2] = loaded.z, four[3] = loaded.w;
  });
  return values;
}

template <class Values>
__device__ __forceinline__ void add(Values& values, const float* matrix, const LanePlace& place,
                                    int pitch) {
  if (matrix == nullptr) return;
  const auto terms = load<Values>(matrix, place, pitch);
  values.for_each([&](int i, int j, float& value) { value += terms.at[i][j]; });
}

__device__ __forceinline__ void store_four_if(bool wanted, float* target, const float* four) {
  const uint32_t words[] = {__float_as_uint(four[0]), __float_as_uint(four[1]),
                            __float_as_uint(four[2]), __float_as_uint(four[3])};
  store_global_if(wanted, target, words);
}

template <class Values>
__device__ __forceinline__ void store(Values& values, float* matrix, const LanePlace& place) {
  for_each_four(values, place, place.shape.n, [&](float* four, int64_t offset, bool inside) {
    store_four_if(inside, matrix + offset, four);
  });
}

// Each lane of a quad draws one word of each of its rows, and the quad exchanges them.
template <class Values>
__device__ __forceinline__ void drop(Values& values, const Dropout& dropout,
                                     const LanePlace& place) {
  if (!dropout.active()) return;
  const int in_quad = lane_index() % kQuadSize;
  uint32_t drawn[Values::kLaneRows];
  dropout.keep_words(dropout.key(), drawn, [&](int i) {
    return WordPlace{place.row(i),
                     static_cast<uint32_t>(place.warp_corner.column / kKeepWordBits + in_quad)};
  });
  uint32_t bits = 0;
  values.for_each([&](int i, int j, float& value) {
    const int column = split_column(0, j);
    if (column % kKeepWordBits == 0) {
      bits = __shfl_sync(kWholeWarp, drawn[i], column / kKeepWordBits, kQuadSize) >>
             split_column(in_quad, 0);
    }
    value *= bits >> column % kKeepWordBits & 1 ? dropout.scale : 0.f;
  });
}

// Of the warp's rows, into their row of `partials`.
template <class Values>
__device__ __forceinline__ void store_column_sums(const Values& values, float* partials,
                                                  const LanePlace& place) {
  static_assert(kSplitSumRows == kWarpRows);
  float sums[Values::kLaneColumns];
#pragma unroll
  for (int j = 0; j < Values::kLaneColumns; ++j) {
    sums[j] = (place.row(0) < place.shape.m ? values.at[0][j] : 0.f) +
              (place.row(1) < place.shape.m ? values.at[1][j] : 0.f);
  }
  // At each step, two lanes each take half of the columns that they both hold, down to four.
  int first = 0;
  bool duplicate = false;
#pragma unroll
  for (int distance = kQuadSize, held = Values::kLaneColumns; distance < kWarpSize; distance *= 2) {
    const bool upper = lane_index() & distance;
    const int step = held > kLaneColumnsTogether ? held /= 2 : 0;
#pragma unroll
    for (int j = 0; j < Values::kLaneColumns; ++j) {
      if (j >= held) break;
      const float given = upper ? sums[j] : sums[j + step];
      sums[j] = (upper ? sums[j + step] : sums[j]) + __shfl_xor_sync(kWholeWarp, given, distance);
    }
    first += upper ? step : 0;
    duplicate |= upper && step == 0;
  }
  const int column = place.column(first);
  store_four_if(!duplicate && place.warp_corner.row < place.shape.m && column < place.shape.n,
                partials + int64_t{place.warp_corner.row / kWarpRows} * place.shape.n + column,
                sums);
}

__device__ __forceinline__ float* of_share(float* products, const LanePlace& place) {
  return products + int64_t{place.share} * place.shape.m * place.shape.n;
}

}  // namespace

struct FinishForward : SplitForward {
  static constexpr bool kLeftTransposed = false;

  template <class Sums>
  __device__ __forceinline__ void finish(Sums& sums, const LanePlace& place) const {
    if (product != nullptr) store(sums, product, place);
    add(sums, bias, place, 0);
    with_activation<float>(activation, [&](auto function) {
      sums.for_each([&](int, int, float& x) { x = function.value(x, 1.f); });
    });
    drop(sums, dropout, place);
    add(sums, residual, place, place.shape.n);
    store(sums, of_share(out, place), place);
  }
};

struct FinishBackward : SplitBackward {
  static constexpr bool kLeftTransposed = false;

  template <class Sums>
  __device__ __forceinline__ void finish(Sums& sums, const LanePlace& place) const {
    auto inputs = load<Sums>(source, place, place.shape.n);
    drop(sums, dropout, place);
    add(inputs, bias, place, 0);
    with_activation<float>(activation, [&](auto function) {
      sums.for_each([&](int i, int j, float& g) { g = function.backward(inputs.at[i][j], g); });
    });
    store(sums, out, place);
    if (bias_partials != nullptr) store_column_sums(sums, bias_partials, place);
  }
};

struct FinishOuter : SplitOuter {
  static constexpr bool kLeftTransposed = true;

  template <class Sums>
  __device__ __forceinline__ void finish(Sums& sums, const LanePlace& place) const {
    float* const gOut = of_share(out, place);
    if (!out_transposed) return store(sums, gOut, place);
#pragma unroll
    for (int j = 0; j < Sums::kLaneColumns; ++j) {
      if (place.row(0) >= place.shape.m || place.column(j) >= place.shape.n) continue;
      *reinterpret_cast<float2*>(gOut + int64_t{place.column(j)} * place.shape.m + place.row(0)) = {
          sums.at[0][j], sums.at[1][j]};
    }
  }
};

void launch_split_gemm(const SplitOperands& p, SplitForward epilogue, cudaStream_t stream) {
  if (p.shape.shares == 1) return launch_with_epilogue(p, FinishForward{epilogue}, stream);
  launch_with_epilogue(p, FinishForward{{.out = p.share_products}}, stream);
  launch_add_shares(p, epilogue, stream);
}

void launch_split_gemm(const SplitOperands& p, SplitBackward epilogue, cudaStream_t stream) {
  launch_with_epilogue(p, FinishBackward{epilogue}, stream);
}

void launch_split_gemm(const SplitOperands& p, SplitOuter epilogue, cudaStream_t stream) {
  if (p.shape.shares == 1) return launch_with_epilogue(p, FinishOuter{epilogue}, stream);
  launch_with_epilogue(p, FinishOuter{{p.share_products, epilogue.out_transposed}}, stream);
  launch_add_shares(p, {.out = epilogue.out}, stream);
}

}  // namespace tileformer::hopper
