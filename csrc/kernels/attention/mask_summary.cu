// One block looks at one cell of a mask.
#include "common/launch.cuh"
#include "common/score_mask.cuh"
#include "kernels/attention/attention.h"

namespace tileformer {

constexpr int kRowsAtOnce = 4;

__global__ void __launch_bounds__(kMaskCell* kRowsAtOnce)
    summarise_mask(const ScoreMask mask, const MaskSummary summary, int queries, int keys) {
  await_earlier_kernels();
  const unsigned cell_row = blockIdx.x / summary.key_cells;
  const unsigned matrix = cell_row / summary.query_cells;
  const int key = blockIdx.x % summary.key_cells * kMaskCell + threadIdx.x;
  const int first_query = cell_row % summary.query_cells * kMaskCell;
  const int end_query = min(first_query + kMaskCell, mask.query_stride == 0 ? 1 : queries);
  const int64_t column =
      mask.head_offset(matrix / summary.heads, matrix % summary.heads) + key * mask.key_stride;

  bool visible = false;
  bool biased = false;
  if (key < keys) {
    with_mask_reader(mask, [&](auto bias_at) {
      for (int query = first_query + threadIdx.y; query < end_query; query += kRowsAtOnce) {
        const float bias = bias_at(column + query * mask.query_stride);
        visible |= bias != -INFINITY;
        biased |= bias != 0.f;
      }
    });
  }
  const int flags =
      (__syncthreads_or(visible) ? kSomeVisible : 0) | (__syncthreads_or(biased) ? kSomeBiased : 0);
  if (threadIdx.x == 0 && threadIdx.y == 0) summary.cells[blockIdx.x] = flags;
}

MaskSummary mask_summary_shape(const AttentionParams& p, int index) {
  const ScoreMask& mask = p.masking.masks[index];
  return {.batch = mask.batch_stride == 0 ? 1 : p.batch,
          .heads = mask.head_stride == 0 ? 1 : p.heads,
          .query_cells = mask.query_stride == 0 ? 1 : ceil_div(p.queries.length, kMaskCell),
          .key_cells = ceil_div(p.keys.length, kMaskCell)};
}

void launch_mask_summaries(const AttentionParams& p, cudaStream_t stream) {
  if (p.batch == 0 || p.heads == 0 || p.queries.length == 0 || p.keys.length == 0) return;
  for (int index = 0; index < kMaskCount; ++index) {
    if (p.masking.masks[index].data == nullptr) continue;
    const MaskSummary& s = p.summaries[index];
    const unsigned cells = grid_size(int64_t{s.batch} * s.heads * s.query_cells * s.key_cells);
    launch_kernel("summarise_mask", summarise_mask, {cells, dim3(kMaskCell, kRowsAtOnce)}, stream,
                  p.masking.masks[index], s, p.queries.length, p.keys.length);
  }
}

}  // namespace tileformer
