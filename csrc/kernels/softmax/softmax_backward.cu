// With g = grad_dropped times the dropout factor: grad_logits = probs * (g - sum(probs * g)).
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/softmax/softmax.h"

namespace tileformer {

constexpr int kRows = 2;

template <class Score, class Prob, bool kHeld>
__global__ void __launch_bounds__(kLargestTeam, 2) softmax_backward(const SoftmaxBackwardParams p) {
  await_earlier_kernels();
  using Packs = ThreadPacks<kRows, kHeld>;
  const int chunks = chunk_count<kHeld>(p.shape.width);
  Pack<Prob> probs[kRows];
  float g[kRows][kPackSize];
  const auto load = [&](const Packs& packs) {
    Pack<Score> grad_dropped[kRows];
    packs.load(grad_dropped, p.grad_dropped, p.shape.pitch);
    packs.load(probs, p.probs, p.shape.pitch);
    const PackDropout<kRows> dropout(p.dropout, packs);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        g[r][i] = __fmul_rn(grad_dropped[r][i], dropout.factor(r, i));
      }
    }
  };

  float expected[kRows] = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    load(Packs(blockIdx.x, chunk, p.shape.rows, p.shape.width));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) expected[r] += probs[r][i] * g[r][i];
    }
  }
  TeamReducer()(expected, Sum{});

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Packs packs(blockIdx.x, chunk, p.shape.rows, p.shape.width);
    if (chunks > 1) load(packs);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) g[r][i] = probs[r][i] * (g[r][i] - expected[r]);
      packs.store(r, Pack<Prob>(g[r]), p.grad_logits, p.shape.pitch);
    }
  }
}

void launch_softmax_backward(const SoftmaxBackwardParams& p, cudaStream_t stream) {
  const SoftmaxShape& matrix = p.shape;
  if (matrix.rows == 0 || matrix.width == 0) return;
  const RowTeams shape = RowTeams::across(matrix.width);
  const bool held = shape.holds(matrix.width) && matrix.pitch % kPackSize == 0 &&
                    vector_aligned(p.grad_dropped, p.probs, p.grad_logits);
  with_type_pair(matrix.prob_dtype, matrix.score_dtype, [&](auto prob, auto score) {
    with_flag(held, [&](auto is_held) {
      launch_kernel("softmax_backward",
                    softmax_backward<decltype(score), decltype(prob), is_held()>,
                    {grid_size(shape.steps(matrix.rows, kRows)), block_shape(shape)}, stream, p);
    });
  });
}

}  // namespace tileformer
