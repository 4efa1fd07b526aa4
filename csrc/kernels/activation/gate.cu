#include "common/dispatch.cuh"
#include "common/gate.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/activation/gate.h"

namespace tileformer {

constexpr int gate_rows_per_thread(bool is_whole) { return is_whole ? 2 : 1; }

template <class T, bool kWhole, bool kBackward>
__global__ void __launch_bounds__(kStackedBlockThreads)
    gate_pass(const GateParams p, unsigned chunks) {
  await_earlier_kernels();
  constexpr int kRows = gate_rows_per_thread(kWhole);
  const int64_t step = last_step<kRows>(p.rows) - blockIdx.x / chunks;
  const ThreadPacks<kRows, kWhole> packs(step, blockIdx.x % chunks, p.rows, p.width);
  Pack<T> gate[kRows], other[kRows], grad_hidden[kRows];
  packs.load(gate, p.product, 2 * p.width);
  packs.load(other, static_cast<const T*>(p.product) + p.width, 2 * p.width);
  if constexpr (kBackward) packs.load(grad_hidden, p.grad_hidden, p.width);
  const PackDropout<kRows> dropout(p.dropout, packs);

  with_activation<T>(p.activation, [&](auto function) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const GatePacks<T> product{gate[r], other[r]};
      const auto factor = [&](int i) { return dropout.factor(r, i); };
      packs.store(r, product.hidden(function, factor), p.hidden, p.width);
      if constexpr (kBackward) {
        const GatePacks<T> grad = product.gradients(function, factor, grad_hidden[r]);
        packs.store(r, grad.gate, p.grad_product, 2 * p.width);
        packs.store(r, grad.other, static_cast<T*>(p.grad_product) + p.width, 2 * p.width);
      }
    }
  });
}

void launch_gate(const GateParams& p, cudaStream_t stream) {
  if (p.rows == 0 || p.width == 0) return;
  const RowTeams shape = RowTeams::across(p.width, kWarpSize);
  const unsigned chunks = grid_size(ceil_div(p.width, shape.columns()));
  const bool is_whole = p.width % kPackSize == 0 &&
                        vector_aligned(p.product, p.hidden, p.grad_hidden, p.grad_product);
  const unsigned blocks = grid_size(shape.steps(p.rows, gate_rows_per_thread(is_whole)) * chunks);
  with_type(p.dtype, [&]<class T>(T) {
    with_flag(is_whole, [&](auto whole) {
      const auto kernel =
          p.grad_product != nullptr ? gate_pass<T, whole(), true> : gate_pass<T, whole(), false>;
      launch_kernel("gate_pass", kernel, {blocks, block_shape(shape)}, stream, p, chunks);
    });
  });
}

}  // namespace tileformer
