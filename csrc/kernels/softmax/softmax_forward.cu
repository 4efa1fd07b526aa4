// Three passes over registers: the maximum, the sum of exponentials, the quotient. A row that is
// wider than its team is read again for each pass.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/row_teams.cuh"
#include "common/score_mask.cuh"
#include "kernels/softmax/softmax.h"

namespace tileformer {
namespace {

constexpr int kRows = 4;

template <class Packs>
__device__ __forceinline__ void apply_masking(float (&logits)[kPackSize],
                                              const SoftmaxForwardParams& p, const Packs& packs,
                                              int r) {
  const int64_t row = packs.first_row + r;
  const int64_t query = row % p.queries;
  const int64_t head = row / p.queries % p.heads;
  const int64_t batch = row / p.queries / p.heads;
#pragma unroll 1
  for (const ScoreMask& mask : p.masking.masks) {
    if (mask.data == nullptr) continue;
    const int64_t first =
        mask.head_offset(batch, head) + query * mask.query_stride + packs.column * mask.key_stride;
    with_mask_reader(mask, [&](auto bias_at) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (packs.has_column(i)) logits[i] += bias_at(first + i * mask.key_stride);
      }
    });
  }
  if (!p.masking.band.is_bounded()) return;
  const Span visible =
      BandLimits(p.masking.band, p.queries, p.shape.width).keys_of({int(query), int(query) + 1});
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if (packs.column + i < visible.begin || packs.column + i >= visible.end) logits[i] = -INFINITY;
  }
}

template <class Score, class Packs>
__device__ __forceinline__ void load_logits(float (&logits)[kRows][kPackSize],
                                            const SoftmaxForwardParams& p, const Packs& packs) {
  Pack<Score> scores[kRows];
  packs.load(scores, p.scores, p.shape.pitch);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      logits[r][i] = packs.has_column(i) ? __fmul_rn(scores[r][i], p.scale) : -INFINITY;
    }
  }
  if (!p.masking.band.is_bounded() && !p.masking.has_masks()) return;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r < packs.rows) apply_masking(logits[r], p, packs, r);
  }
}

}  // namespace

template <class Score, class Prob, bool kHeld>
__global__ void __launch_bounds__(kLargestTeam, kHeld ? 2 : 1)
    softmax_forward(const __grid_constant__ SoftmaxForwardParams p) {
  await_earlier_kernels();
  const int chunks = chunk_count<kHeld>(p.shape.width);
  const auto packs_of = [&](int chunk) {
    return ThreadPacks<kRows, kHeld>(blockIdx.x, chunk, p.shape.rows, p.shape.width);
  };
  TeamReducer reduce;
  float values[kRows][kPackSize];  // logits, then their exponentials

  float largest[kRows];
#pragma unroll
  for (float& value : largest) value = -INFINITY;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    load_logits<Score>(values, p, packs_of(chunk));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (const float logit : values[r]) largest[r] = fmaxf(largest[r], logit);
    }
  }
  reduce(largest, Max{});

  const auto exponentiate = [&](int chunk) {
    if (chunks > 1) load_logits<Score>(values, p, packs_of(chunk));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float shift = largest[r] == -INFINITY ? 0.f : largest[r];
#pragma unroll
      for (float& value : values[r]) value = exp_for<Prob>(value - shift);
    }
  };
  float total[kRows] = {};
  for (int chunk = 0; chunk < chunks; ++chunk) {
    exponentiate(chunk);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float pack_total = 0.f;
#pragma unroll
      for (const float value : values[r]) pack_total += value;
      total[r] += pack_total;
    }
  }
  reduce(total, Sum{});

  for (int chunk = 0; chunk < chunks; ++chunk) {
    if (chunks > 1) exponentiate(chunk);
    const auto packs = packs_of(chunk);
    const PackDropout<kRows> dropout(p.dropout, packs);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float inverse = total[r] == 0.f && p.zero_hidden_rows ? 0.f : 1.f / total[r];
#pragma unroll
      for (float& value : values[r]) value *= inverse;
      packs.store(r, Pack<Prob>(values[r]), p.probs, p.shape.pitch);
      if (p.dropped == nullptr) continue;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[r][i] *= dropout.factor(r, i);
      packs.store(r, Pack<Prob>(values[r]), p.dropped, p.shape.pitch);
    }
  }
}

void launch_softmax_forward(const SoftmaxForwardParams& p, cudaStream_t stream) {
  const SoftmaxShape& matrix = p.shape;
  if (matrix.rows == 0 || matrix.width == 0) return;
  const RowTeams shape = RowTeams::across(matrix.width);
  const bool held = shape.holds(matrix.width) && matrix.pitch % kPackSize == 0 &&
                    vector_aligned(p.scores, p.probs, p.dropped);
  with_type_pair(matrix.prob_dtype, matrix.score_dtype, [&](auto prob, auto score) {
    with_flag(held, [&](auto is_held) {
      launch_kernel("softmax_forward", softmax_forward<decltype(score), decltype(prob), is_held()>,
                    {grid_size(shape.steps(matrix.rows, kRows)), block_shape(shape)}, stream, p);
    });
  });
}

}  // namespace tileformer
