// The fused GEMM's epilogues for a gated feed-forward block.
#include "common/gate.cuh"
#include "kernels/gemm/hopper/kernel.cuh"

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

void launch_gemm(const GemmOperands& p, const GateEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) { launch_fused_gemm<T>(p, Gate{epilogue}, stream); });
}

void launch_gemm(const GemmOperands& p, const GateGradientEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype,
                 [&]<class T>(T) { launch_fused_gemm<T>(p, DifferentiateGate{epilogue}, stream); });
}

}  // namespace tileformer::hopper
