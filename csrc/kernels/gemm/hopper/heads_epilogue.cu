// The fused GEMM's epilogue for queries, keys and values. A head lies in neighbouring lanes. Each
// reads the other half's pack from the tile, since shuffles are slow beside the tensor cores.
#include "kernels/gemm/hopper/kernel.cuh"

namespace tileformer::hopper {

template <class Table>
struct PrepareHeads : HeadsEpilogue {
  static constexpr WeightForm kForm = WeightForm::kForward;

  template <class T>
  __device__ __forceinline__ void finish(const ProductRows<T>& rows) const {
    const int lanes = head_size / kPackSize, feature = lane_index() * kPackSize & (head_size - 1);
    const bool is_value = rows.column() >= runs[2].first_column;
    const HeadRun& run = runs[rows.column() >= runs[1].first_column ? 1 : 0];
    const bool turns = !is_value && feature < tables.size;
    const int half = tables.size / 2, to_other = !turns ? 0 : feature < half ? half : -half;
    float weight[kPackSize], other_weight[kPackSize];  // the latter has the sine's sign
    load_floats<true>(weight, run.weight, feature, kPackSize, 1.f);
    load_floats<true>(other_weight, run.weight, feature + to_other, kPackSize, 1.f);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      weight[i] = is_value ? 1.f : weight[i] + run.weight_offset;
      other_weight[i] = (other_weight[i] + run.weight_offset) * (to_other > 0 ? -1.f : 1.f);
    }

    int position = rows.first_row() % static_cast<int>(tables.rows);
    Pack<Table> cos, sin;
    const auto fetch = [&] {
      const int64_t at = int64_t{position} * tables.size + feature;
      const auto load = [&](const AnyVector& table) {
        return Pack<Table>::template load<true>(static_cast<const Table*>(table.data) + at,
                                                turns ? kPackSize : 0);
      };
      cos = load(tables.cos), sin = load(tables.sin);
      position = position + 1 == tables.rows ? 0 : position + 1;
    };
    const int count = rows.count();
    int64_t offset = rows.first_row() * pitch + rows.column();
    fetch();
    rows.await();
#pragma unroll 1
    for (int row = 0; row < kWarpRows; ++row, offset += pitch) {
      const Pack<T> own = rows.read(row),
                    other = rows.read(row, lane_index() * kPackSize + to_other);
      if (row + 1 == kWarpRows) rows.release();
      own.store_if(row < count && product != nullptr, static_cast<T*>(product) + offset);
      float y[kPackSize], squares = 0.f;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        squares += own[i] * own[i];
        y[i] = own[i] * weight[i];
        if (turns) y[i] = fmaf(y[i], cos[i], other[i] * other_weight[i] * sin[i]);
      }
      fetch();
      if (runs[0].norm == NormKind::kRms) {
        for (int distance = 1; distance < lanes; distance *= 2)
          squares += __shfl_xor_sync(kWholeWarp, squares, distance);
        const float scale = is_value ? 1.f : rsqrtf(__fdividef(squares, head_size) + run.eps);
#pragma unroll
        for (float& value : y) value *= scale;
      }
      Pack<T>(y).store_if(row < count, static_cast<T*>(out) + offset);
    }
  }
};

void launch_gemm(const GemmOperands& p, const HeadsEpilogue& epilogue, cudaStream_t stream) {
  with_half_type(p.dtype, [&]<class T>(T) {
    epilogue.tables.cos.dtype == p.dtype
        ? launch_fused_gemm<T>(p, PrepareHeads<T>{epilogue}, stream)
        : launch_fused_gemm<T>(p, PrepareHeads<float>{epilogue}, stream);
  });
}

}  // namespace tileformer::hopper
