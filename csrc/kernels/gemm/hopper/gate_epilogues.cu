// The fused GEMM's epilogues for a gated feed-forward block.
#include "common/gate.cuh"
#include "kernels/gemm/hopper/row_writers.cuh"

namespace tileformer::hopper {
namespace {

struct NoDropout {
  __device__ __forceinline__ float operator()(int) const { return 1.f; }
};

}  // namespace

// A tile is the gate's columns beside the other half's. So half a warp covers a row.
struct Gate : GateEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForwardPair;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kHalf = kGemmTileColumns / 2, kLanes = kHalf / kPackSize;
    const int within = lane_index() % kLanes * kPackSize, first = lane_index() / kLanes;
    const int column = rows.corner().column / 2 + within, n = rows.width();
    const int count = column < n ? rows.height() : 0;
    const int64_t row_start = int64_t{rows.first_row() + first} * n;
    T* gHidden = static_cast<T*>(hidden) + row_start + column;
    T* gProduct = static_cast<T*>(product) + 2 * row_start + column;
    with_activation<T>(activation, [&](auto function) {
      rows.await();
#pragma unroll 2
      for (int pair = 0; pair < kWarpRows; pair += 2) {
        const int row = pair + first;
        const GatePacks<T> packs{rows.read(row, within), rows.read(row, kHalf + within)};
        if (pair + 2 == kWarpRows) rows.release();
        packs.gate.store_if(row < count && product != nullptr, gProduct);
        packs.other.store_if(row < count && product != nullptr, gProduct + n);
        packs.hidden(function, NoDropout{}).store_if(row < count, gHidden);
        gHidden += 2 * int64_t{n}, gProduct += 4 * int64_t{n};
      }
    });
  }
};

struct DifferentiateGate : GateGradientEpilogue {
  static constexpr WeightForm kForm = WeightForm::kBackward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kAhead = 2;
    const int count = min(rows.count(), kWarpRows), n = rows.width();
    const int64_t pitch = 2 * int64_t{n};
    int64_t offset = rows.first_row() * pitch + rows.column();
    T* gHidden = rows.template in<T>(hidden);
    const auto at = [&](int rows_on) {
      return static_cast<const T*>(product) + offset + rows_on * pitch;
    };
    const auto fetch = [&](int row, int rows_on) {
      const int wanted = row + rows_on < count ? kPackSize : 0;
      return GatePacks<T>{Pack<T>::template load<true>(at(rows_on), wanted),
                          Pack<T>::template load<true>(at(rows_on) + n, wanted)};
    };
    for (int row = lane_index() % 8; row < count; row += 8)
      prefetch_to_l2(at(row)), prefetch_to_l2(at(row) + n);
    GatePacks<T> ahead[kAhead];
#pragma unroll
    for (int r = 0; r < kAhead; ++r) ahead[r] = fetch(0, r);
    with_activation<T>(activation, [&](auto function) {
      rows.await();
#pragma unroll 1
      for (int first = 0; first < kWarpRows; first += kAhead) {
#pragma unroll
        for (int r = 0; r < kAhead; ++r, offset += pitch, gHidden += n) {
          const int row = first + r;
          const Pack<T> grad_hidden = rows.read(row);
          if (row + 1 == kWarpRows) rows.release();
          const Pack<T> values = ahead[r].hidden(function, NoDropout{});
          const GatePacks<T> grad = ahead[r].gradients(function, NoDropout{}, grad_hidden);
          ahead[r] = fetch(row, kAhead);
          values.store_if(row < count && hidden != nullptr, gHidden);
          grad.gate.store_if(row < count, static_cast<T*>(grad_product) + offset);
          grad.other.store_if(row < count, static_cast<T*>(grad_product) + offset + n);
        }
      }
    });
  }
};

struct GateInFp8 : Fp8GateEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForwardPair;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kHalf = kGemmTileColumns / 2, kLanes = kHalf / kPackSize;
    const int within = lane_index() % kLanes * kPackSize, first = lane_index() / kLanes;
    const bool keeps_product = product.values != nullptr;
    Fp8Writer<T, 1, true> of_hidden(rows, hidden);
    Fp8Writer<T, 2, true> of_product(rows, product);
    with_activation<T>(activation, [&](auto function) {
      rows.await();
#pragma unroll 2
      for (int pair = 0; pair < kWarpRows; pair += 2) {
        const int row = pair + first;
        const Pack<T> gate = rows.read(row, within), other = rows.read(row, kHalf + within);
        if (pair + 2 == kWarpRows) rows.release();
        float values[kPackSize];
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) values[i] = function.value(gate[i], 1.f) * other[i];
        const bool is_inside = row < rows.height();
        of_hidden.put(pair, is_inside, values);
        if (keeps_product) of_product.put(pair, is_inside, gate, other);
      }
    });
    of_hidden.finish();
    if (keeps_product) of_product.finish();
  }
};

struct DifferentiateGateInFp8 : Fp8GateGradientEpilogue {
  static constexpr WeightForm kForm = WeightForm::kBackward;

  struct Halves {
    Pack<Fp8> gate, other;
    uint8_t gate_exponent, other_exponent;
  };

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    constexpr int kAhead = 2;
    const int count = min(rows.count(), kWarpRows), n = rows.width();
    const uint8_t* next = product.values + 2 * int64_t{n} * rows.first_row() + rows.column();
    const uint8_t* const exponents =
        product.exponents + rows.column() / kFp8Group * product.group_pitch + rows.first_row();
    const int64_t to_other = n / kFp8Group * product.group_pitch;
    const auto fetch = [&](int row) -> Halves {
      const bool is_inside = row < count;
      const uint8_t* const own = next;
      next += 2 * n;
      return {Pack<Fp8>::load<true>(own, is_inside ? kPackSize : 0),
              Pack<Fp8>::load<true>(own + n, is_inside ? kPackSize : 0),
              is_inside ? exponents[row] : uint8_t{},
              is_inside ? exponents[to_other + row] : uint8_t{}};
    };
    if (const int row = lane_index() % kWarpRows; row < count)
      prefetch_to_l2(next + 2 * int64_t{n} * row), prefetch_to_l2(next + 2 * int64_t{n} * row + n);
    Halves ahead[kAhead];
#pragma unroll
    for (int r = 0; r < kAhead; ++r) ahead[r] = fetch(r);
    Fp8Writer<T, 2> writer(rows, grad_product);
    with_activation<T>(activation, [&](auto function) {
      rows.await();
#pragma unroll 1
      for (int first = 0; first < kWarpRows; first += kAhead) {
#pragma unroll
        for (int r = 0; r < kAhead; ++r) {
          const int row = first + r;
          const Pack<T> grad_hidden = rows.read(row);
          if (row + 1 == kWarpRows) rows.release();
          const Halves& own = ahead[r];
          float grad_gate[kPackSize], grad_other[kPackSize];
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            const float gate = own.gate[i] * scale_of(own.gate_exponent),
                        other = own.other[i] * scale_of(own.other_exponent);
            grad_gate[i] = function.backward(gate, grad_hidden[i] * other);
            grad_other[i] = function.value(gate, 1.f) * grad_hidden[i];
          }
          writer.put(row, row < count, grad_gate, grad_other);
          ahead[r] = fetch(row + kAhead);
        }
      }
    });
    __syncwarp();  // they may overwrite the exponents that other lanes have read
    writer.finish();
  }
};

void launch_gemm(const GemmOperands& p, const Fp8GateEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype,
                 [&]<class T>(T) { launch_fused_gemm<T>(p, GateInFp8{epilogue}, stream); });
}

void launch_gemm(const GemmOperands& p, const Fp8GateGradientEpilogue& epilogue,
                 cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) {
    launch_fused_gemm<T>(p, DifferentiateGateInFp8{epilogue}, stream);
  });
}

void launch_gemm(const GemmOperands& p, const GateEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) { launch_fused_gemm<T>(p, Gate{epilogue}, stream); });
}

void launch_gemm(const GemmOperands& p, const GateGradientEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype,
                 [&]<class T>(T) { launch_fused_gemm<T>(p, DifferentiateGate{epilogue}, stream); });
}

}  // namespace tileformer::hopper
