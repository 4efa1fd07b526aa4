// Everything that hides or biases scores in a tile: masks, causality and the ends of the sequence.
#pragma once

#include "common/fragments.cuh"
#include "common/math.cuh"
#include "common/score_mask.cuh"
#include "common/warp.cuh"
#include "kernels/attention/scheduler.cuh"

namespace tileformer {

// What a tile needs. Bit m asks for mask m to be read.
using TileNeeds = int;
constexpr TileNeeds kSkipTile = -1;

class HeadMasking {
 public:
  __device__ __forceinline__ HeadMasking(const AttentionParams& p, int batch, int head, int queries,
                                         int keys)
      : p_(p), batch_(batch), head_(head), queries_(queries), keys_(keys) {}

  // Scores stay unscaled where a positive scale can join the exponential's own factor. With masks
  // they cannot, and they stay in natural units: finfo.min times log2(e) would overflow.
  __device__ __forceinline__ static bool scales_first(const AttentionParams& p) {
    return p.masking.has_masks() || !(p.scale > 0.f);
  }

  // The factor that takes a difference of scores, as `apply` leaves them, to a power of two.
  __device__ __forceinline__ static float score_unit(const AttentionParams& p) {
    return scales_first(p) ? kLog2E : p.scale * kLog2E;
  }

  // Causality leaves queries before `end_query` no key from here on.
  __device__ __forceinline__ int end_key(int end_query) const {
    return p_.masking.causal ? min(keys_, end_query + p_.masking.causal_offset) : keys_;
  }

  // Causality leaves keys from `first_key` on no query before this one.
  __device__ __forceinline__ int first_query(int first_key) const {
    return p_.masking.causal ? max(0, first_key - p_.masking.causal_offset) : 0;
  }

  // For queries from `first_query` on, `apply` changes no score of an existing key before this one.
  __device__ __forceinline__ int end_of_plain_keys(int first_query) const {
    if (scales_first(p_)) return 0;
    return p_.masking.causal ? first_query + p_.masking.causal_offset + 1 : INT_MAX;
  }

  // Whether any of these scores exists and survives causality.
  __device__ __forceinline__ bool reaches(Span queries, Span keys) const {
    return queries.begin < queries_ && keys.begin < end_key(queries.end);
  }

  __device__ __forceinline__ TileNeeds needs(Span queries, Span keys) const {
    TileNeeds needs = 0;
#pragma unroll 1
    for (int m = 0; m < kMaskCount && p_.masking.has_masks(); ++m) {
      if (p_.masking.masks[m].data == nullptr) continue;
      const int flags = cell_flags(p_.summaries[m], queries, keys);
      if (!(flags & kSomeVisible)) return kSkipTile;
      if (flags & kSomeBiased) needs |= 1 << m;
    }
    return needs;
  }

  // `scores` are a warp's, from (first_row, first_column) on. Its rows are queries, or keys if
  // kTransposed. Queries past the end may be left as they are: their results are never stored.
  template <bool kTransposed, class Scores>
  __device__ __forceinline__ void apply(Scores& scores, int first_row, int first_column,
                                        TileNeeds needs) const {
    const unsigned lane = lane_index();
    const int rows = kTransposed ? keys_ : queries_;
    const int columns = kTransposed ? queries_ : keys_;
    if (scales_first(p_)) {
      scores.for_each([&](int, int, float& score) { score = __fmul_rn(score, p_.scale); });
    }

#pragma unroll 1
    for (int m = 0; needs >> m != 0; ++m) {
      if (needs >> m & 1)
        add_mask<kTransposed>(scores, p_.masking.masks[m], first_row, first_column);
    }

    const int last_key = kTransposed ? first_row + Scores::kRows : first_column + Scores::kColumns;
    const bool crosses_diagonal =
        p_.masking.causal &&
        last_key - 1 > (kTransposed ? first_column : first_row) + p_.masking.causal_offset;
    if (!crosses_diagonal && first_column + Scores::kColumns <= columns && last_key <= keys_)
      return;
    const int own_column = first_column + fragment_column(lane, 0);
    scores.for_each([&](int i, int j, float& score) {
      const int row = first_row + fragment_row(lane, i);
      const int begin = kTransposed ? first_query(row) : 0;
      const int end = kTransposed ? (row < rows ? columns : 0) : end_key(row + 1);
      // Relative to the lane's first column, so that each comparison is with a constant.
      const int column = fragment_column(0, j);
      if (column < begin - own_column || column >= end - own_column) score = -INFINITY;
    });
  }

 private:
  // A few columns at a time, in a real loop: given all the reads at once, the compiler starts them
  // all, and spills. Past the end of an axis, the last element is read again.
  template <bool kTransposed, class Scores>
  __device__ __forceinline__ void add_mask(Scores& scores, const ScoreMask& mask, int first_row,
                                           int first_column) const {
    constexpr int kAtOnce = Scores::kLaneColumns < 8 ? Scores::kLaneColumns : 8;
    const unsigned lane = lane_index();
    const int last_row = (kTransposed ? keys_ : queries_) - 1;
    const int last_column = (kTransposed ? queries_ : keys_) - 1;
    const int64_t row_stride = kTransposed ? mask.key_stride : mask.query_stride;
    const int64_t column_stride = kTransposed ? mask.query_stride : mask.key_stride;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (i > 0 && row_stride == 0) break;  // the first row's biases have gone to all
      const int64_t row_start = mask.head_offset(batch_, head_) +
                                min(first_row + fragment_row(lane, i), last_row) * row_stride;
      const int batch_size = column_stride == 0 ? Scores::kLaneColumns : kAtOnce;
#pragma unroll 1
      for (int first = 0; first < Scores::kLaneColumns; first += batch_size) {
        float biases[kAtOnce];
        with_mask_reader(mask, [&](auto bias_at) {
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const int column = first_column + 4 * first + fragment_column(lane, j);
            biases[j] = bias_at(row_start + min(column, last_column) * column_stride);
          }
        });
#pragma unroll
        for (int batch = 0; batch < Scores::kLaneColumns; batch += kAtOnce) {
          if (batch != first && column_stride != 0) continue;
          scores.for_each([&](int row, int j, float& score) {
            const bool in_row = row == i || (i == 0 && row_stride == 0);
            if (in_row && j >= batch && j < batch + kAtOnce) score += biases[j - batch];
          });
        }
      }
    }
  }

  __device__ __forceinline__ int cell_flags(const MaskSummary& s, Span queries, Span keys) const {
    const int64_t matrix = int64_t{min(batch_, s.batch - 1)} * s.heads + min(head_, s.heads - 1);
    const int last_row = min((queries.end - 1) / kMaskCell, s.query_cells - 1);
    const int last_column = min((keys.end - 1) / kMaskCell, s.key_cells - 1);
    int flags = 0;
#pragma unroll 1
    for (int row = min(queries.begin / kMaskCell, last_row); row <= last_row; ++row) {
      const uint8_t* cells = s.cells + (matrix * s.query_cells + row) * s.key_cells;
#pragma unroll 1
      for (int column = keys.begin / kMaskCell; column <= last_column; ++column) {
        flags |= __ldg(cells + column);
      }
    }
    return flags;
  }

  const AttentionParams& p_;
  int batch_;
  int head_;
  int queries_;
  int keys_;
};

}  // namespace tileformer
