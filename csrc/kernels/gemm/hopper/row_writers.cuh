// Where an epilogue warp's rows go, one after another: to a matrix of 16 bits, or to one in FP8.
#pragma once

#include "kernels/gemm/hopper/kernel.cuh"

namespace tileformer::hopper {

template <class T>
class PlainWriter {
 public:
  __device__ __forceinline__ PlainWriter(const ProductRows<T>& rows, void* matrix)
      : rows_(rows), next_(rows.template in<T>(matrix)) {}

  __device__ __forceinline__ void put(int, bool is_inside, const float (&values)[kPackSize]) {
    Pack<T>(values).store_if(is_inside, next_);
    next_ += rows_.width();
  }

  __device__ __forceinline__ void finish() const {}

 private:
  const ProductRows<T>& rows_;
  T* next_;
};

// A row's piece of the tile has one scale. The matrix has `kParts` side by side, each as wide as
// the GEMM. With `kTwoRows`, each half of the warp has a row.
template <class T, int kParts = 1, bool kTwoRows = false>
class Fp8Writer {
 public:
  __device__ __forceinline__ Fp8Writer(const ProductRows<T>& rows, const Fp8Matrix& matrix)
      : rows_(rows), matrix_(matrix) {
    next_ =
        matrix.values + int64_t{rows.first_row() + first_row()} * kParts * rows.width() + column();
  }

  // `row` counts within the warp's, and is the lower if there are two.
  template <class... Values>
  __device__ __forceinline__ void put(int row, bool is_inside, const Values&... parts) {
    static_assert(sizeof...(parts) == kParts);
    unsigned exponents = 0, part = 0;
    const auto put_part = [&](const auto& values) {
      const Fp8Scale scale = Fp8Scale::for_largest(largest_in_row(largest_magnitude(values)));
      Pack<Fp8>(values, scale).store_if(is_inside, next_);
      next_ += rows_.width();
      exponents |= scale.exponent << 8 * part++;
    };
    (put_part(parts), ...);
    if (kTwoRows) next_ += kParts * rows_.width();
    if (slot() == row) exponents_ = exponents;
  }

  // Each lane has kept one row's exponents, for its own group of columns.
  __device__ __forceinline__ void finish() const {
    const int row = slot() + first_row(), start = column() / kFp8Group * kFp8Group;
    if ((kTwoRows && slot() % 2 == 1) || row >= rows_.height() || start >= rows_.width()) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int group = (part * rows_.width() + start) / kFp8Group;
      matrix_.exponents[group * matrix_.group_pitch + rows_.first_row() + row] =
          exponents_ >> 8 * part;
    }
  }

 private:
  static constexpr int kGroupLanes = kFp8Group / kPackSize;
  static_assert(kGroupLanes == kWarpRows);

  __device__ __forceinline__ static int slot() { return lane_index() % kGroupLanes; }
  __device__ __forceinline__ static int first_row() {
    return kTwoRows ? lane_index() / kGroupLanes : 0;
  }
  __device__ __forceinline__ int column() const {
    return kTwoRows ? rows_.corner().column / 2 + slot() * kPackSize : rows_.column();
  }

  __device__ __forceinline__ static float largest_in_row(float own) {
    if constexpr (!kTwoRows) return largest_in_warp(own);
    const bool is_upper = first_row() == 1;
    const float lower = largest_in_warp(is_upper ? 0.f : own),
                upper = largest_in_warp(is_upper ? own : 0.f);
    return is_upper ? upper : lower;
  }

  const ProductRows<T>& rows_;
  const Fp8Matrix& matrix_;
  uint8_t* next_;
  unsigned exponents_ = 0;
};

template <bool kFp8, class T>
__device__ __forceinline__ auto row_writer(const ProductRows<T>& rows, void* plain,
                                           const Fp8Matrix& fp8) {
  if constexpr (kFp8) {
    return Fp8Writer<T>(rows, fp8);
  } else {
    return PlainWriter<T>(rows, plain);
  }
}

}  // namespace tileformer::hopper
