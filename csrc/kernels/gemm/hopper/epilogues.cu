// What the fused GEMM does with a warp's 16 rows of a tile.
#include "common/activation.cuh"
#include "kernels/gemm/hopper/row_writers.cuh"

namespace tileformer::hopper {
namespace {

// Calls `visit(row, product, other)` for each row, with the same row of a matrix in global memory.
// That is read kAhead rows ahead, and its first rows are on their way while the product is formed.
template <int kAhead, class Element, class T, class Visit>
__device__ __forceinline__ void stream_rows(const ProductRows<T>& rows, const void* matrix,
                                            Visit visit) {
  const Element* next = rows.template in<Element>(matrix);
  const int count = rows.count();
  Pack<Element> ahead[kAhead];
  const auto fetch = [&](int row) {
    ahead[row % kAhead] = Pack<Element>::template load<true>(next, row < count ? kPackSize : 0);
    next += rows.width();
  };
#pragma unroll
  for (int row = 0; row < kAhead; ++row) fetch(row);
  rows.await();
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    const Pack<T> product = rows.read(row);
    if (row + 1 == kWarpRows) rows.release();
    visit(row, product, ahead[row % kAhead]);
    if (row + kAhead < kWarpRows) fetch(row + kAhead);
  }
}

// Calls `body(function, drops)`. Both branches are taken once, outside the body's loops.
template <class T, class Body>
__device__ __forceinline__ void with_step(Activation activation, const Dropout& dropout,
                                          Body body) {
  with_activation<T>(activation, [&](auto function) {
    dropout.active() ? body(function, std::true_type{}) : body(function, std::false_type{});
  });
}

}  // namespace

struct AddBias : PlainEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    float own_bias[kPackSize];
    rows.load_vector(own_bias, bias);
    const int count = rows.count();
    const auto write_rows = [&](auto* gOut) {
      rows.await();
#pragma unroll 4
      for (int row = 0; row < kWarpRows; ++row, gOut += rows.width()) {
        const Pack<T> product = rows.read(row);
        if (row + 1 == kWarpRows) rows.release();
        float sums[kPackSize];
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sums[i] = product[i] + own_bias[i];
        Pack<std::remove_pointer_t<decltype(gOut)>>(sums).store_if(row < count, gOut);
      }
    };
    out_dtype == DType::kFloat32 ? write_rows(rows.template in<float>(out))
                                 : write_rows(rows.template in<T>(out));
  }
};

template <bool kSlope, bool kFp8>
struct Activate : ActivationEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kRows = 4;  // at a time
    auto keep = rows.dropout(dropout);
    float own_bias[kPackSize];
    rows.load_vector(own_bias, bias);
    auto writer = row_writer<kFp8>(rows, hidden, hidden_in_fp8);
    T* gTrace = rows.template in<T>(kSlope ? slope : product);
    const int count = rows.count();
    with_step<T>(activation, dropout, [&](auto function, auto drops) {
      rows.await();
#pragma unroll 1
      for (int first = 0; first < kWarpRows; first += kRows, keep.move_up_four_rows()) {
        Pack<T> products[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) products[r] = rows.read(first + r);
        if (first + kRows == kWarpRows) rows.release();

#pragma unroll
        for (int r = 0; r < kRows; ++r, gTrace += rows.width()) {
          float values[kPackSize], slopes[kPackSize];
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            const float x = products[r][i] + own_bias[i];
            const float factor = drops ? keep.factor(r, i) : 1.f;
            values[i] = function.value(x, factor);
            slopes[i] = function.backward(x, factor);
          }
          const Pack<T> trace = kSlope ? Pack<T>(slopes) : products[r];
          trace.store_if(first + r < count && (kSlope || product != nullptr), gTrace);
          writer.put(first + r, first + r < count, values);
        }
      }
    });
    writer.finish();
  }
};

template <bool kFp8>
struct Differentiate : SlopeEpilogue {
  static constexpr WeightForm kForm = WeightForm::kBackward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kAhead = kFp8 ? 3 : 6;
    auto writer = row_writer<kFp8>(rows, grad, grad_in_fp8);
    const int count = rows.count();
    for (int row = lane_index() % 8; kFp8 && !gated && row < min(count, kWarpRows); row += 8)
      prefetch_to_l2(rows.template in<T>(slope) + int64_t{row} * rows.width());
    float sums[kPackSize] = {};
    const auto multiply_rows = [&]<class Slope>(Slope, auto apply) {
      stream_rows<kAhead, Slope>(rows, slope,
                                 [&](int row, const Pack<T>& product, const Pack<Slope>& slopes) {
                                   float grads[kPackSize];
#pragma unroll
                                   for (int i = 0; i < kPackSize; ++i)
                                     sums[i] += grads[i] = apply(slopes[i], product[i]);
                                   writer.put(row, row < count, grads);
                                 });
    };
    if (gated) {
      multiply_rows(std::conditional_t<kFp8, Fp8, T>{},
                    [&](float hidden, float g) { return Relu{}.backward(hidden, g * gate_scale); });
    } else {
      multiply_rows(T{}, [](float slope, float g) { return slope * g; });
    }
    writer.finish();
    if (bias_partials != nullptr) rows.store_column_sums(sums, bias_partials);
  }
};

struct Reactivate : ReactivationEpilogue {
  static constexpr WeightForm kForm = WeightForm::kBackward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kRows = 4;  // in each turn of the loop
    constexpr int kAhead = 2;
    const int count = rows.count();
    int64_t offset = rows.offset();
    Pack<T> ahead[kAhead];
    const auto fetch = [&](int row, int rows_on) {
      return Pack<T>::template load<true>(
          static_cast<const T*>(product) + offset + int64_t{rows_on} * rows.width(),
          row + rows_on < min(count, kWarpRows) ? kPackSize : 0);
    };
    for (int row = lane_index() % 8; row < min(count, kWarpRows); row += 8)
      prefetch_to_l2(static_cast<const T*>(product) + offset + int64_t{row} * rows.width());
    auto keep = rows.dropout(dropout);
#pragma unroll
    for (int r = 0; r < kAhead; ++r) ahead[r] = fetch(0, r);
    float own_bias[kPackSize];
    rows.load_vector(own_bias, bias);
    float sums[kPackSize] = {};
    with_step<T>(activation, dropout, [&](auto function, auto drops) {
      rows.await();
#pragma unroll 1
      for (int first = 0; first < kWarpRows; first += kRows, keep.move_up_four_rows()) {
#pragma unroll
        for (int r = 0; r < kRows; ++r, offset += rows.width()) {
          const int row = first + r;
          float values[kPackSize], grads[kPackSize];
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            const float x = ahead[r % kAhead][i] + own_bias[i];
            const float factor = drops ? keep.factor(r, i) : 1.f;
            values[i] = function.value(x, factor);
            grads[i] = function.backward(x, factor);
          }
          const Pack<T> slopes(grads);  // rounded as the forward would have stored them
          Pack<T>(values).store_if(row < count, static_cast<T*>(hidden) + offset);
          ahead[r % kAhead] = fetch(row, kAhead);
          const Pack<T> grad_hidden = rows.read(row);
          if (row + 1 == kWarpRows) rows.release();
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += grads[i] = slopes[i] * grad_hidden[i];
          Pack<T>(grads).store_if(row < count, static_cast<T*>(grad) + offset);
        }
      }
    });
    if (bias_partials != nullptr) rows.store_column_sums(sums, bias_partials);
  }
};

template <class Stream, bool kScaled>
struct AddResidual : ResidualEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    float own_bias[kPackSize];
    rows.load_vector(own_bias, bias);
    Stream* gOut = rows.template in<Stream>(out);
    const int count = rows.count();
    const auto keep = rows.dropout(kScaled ? Dropout{} : dropout);
    float own_scale[kPackSize], path = 1.f;  // lane r has row r's
    if constexpr (kScaled) {
      rows.load_vector(own_scale, scales.by_column, 1.f);
      if (scales.drop_path.active()) {
        const unsigned run =
            unsigned(rows.first_row() + lane_index()) / unsigned(scales.rows_in_a_run);
        const uint32_t word =
            scales.drop_path.keep_word(scales.drop_path.key(), run % unsigned(scales.sequences), 0);
        path = word & 1 ? scales.drop_path.scale : 0.f;
      }
    }
    T* gProduct = rows.template in<T>(this->product);
    stream_rows<rows_per_thread(sizeof(Stream)), Stream>(
        rows, residual, [&](int row, const Pack<T>& product, const Pack<Stream>& stream) {
          const float own_path = kScaled ? __shfl_sync(kWholeWarp, path, row) : 1.f;
          float sums[kPackSize];
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            const float factor = kScaled ? own_path * own_scale[i] : keep.factor(row, i);
            sums[i] = stream[i] + (product[i] + own_bias[i]) * factor;
          }
          if constexpr (kScaled)
            product.store_if(row < count && this->product != nullptr, gProduct);
          Pack<Stream>(sums).store_if(row < count, gOut);
          gOut += rows.width(), gProduct += rows.width();
        });
  }
};

void launch_gemm(const GemmOperands& p, const PlainEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) { launch_fused_gemm<T>(p, AddBias{epilogue}, stream); });
}

void launch_gemm(const GemmOperands& p, const ActivationEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) {
    with_flag(epilogue.slope != nullptr, [&](auto has_slope) {
      epilogue.hidden != nullptr
          ? launch_fused_gemm<T>(p, Activate<has_slope(), false>{epilogue}, stream)
          : launch_fused_gemm<T>(p, Activate<has_slope(), true>{epilogue}, stream);
    });
  });
}

void launch_gemm(const GemmOperands& p, const SlopeEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) {
    epilogue.grad != nullptr ? launch_fused_gemm<T>(p, Differentiate<false>{epilogue}, stream)
                             : launch_fused_gemm<T>(p, Differentiate<true>{epilogue}, stream);
  });
}

void launch_gemm(const GemmOperands& p, const ReactivationEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype,
                 [&]<class T>(T) { launch_fused_gemm<T>(p, Reactivate{epilogue}, stream); });
}

void launch_gemm(const GemmOperands& p, const ResidualEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) {
    with_flag(epilogue.scales.any(), [&](auto is_scaled) {
      epilogue.stream_dtype == p.dtype
          ? launch_fused_gemm<T>(p, AddResidual<T, is_scaled()>{epilogue}, stream)
          : launch_fused_gemm<T>(p, AddResidual<float, is_scaled()>{epilogue}, stream);
    });
  });
}

}  // namespace tileformer::hopper
