// Tiled attention, which never stores the scores:
//
//   out = dropout(softmax(cap(scale * query @ key^T) + masks)) @ value
//
// where cap(x) is softcap * tanh(x / softcap), or x. A head's sink is one more logit in each of its
// softmaxes, which has no value. A query with no visible key gets zeros.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <numbers>

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/score_mask.h"

namespace tileformer {

constexpr int kLargestTiledHead = 256;
constexpr int kTiledHeadMultiple = 8;

// [batch, heads, length, size] with any strides but the last, so that packed QKV is read in place.
// Every row is 16-byte aligned.
struct HeadTensor {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
};

// Positions along the query axis or the key axis.
struct SequenceAxis {
  int length = 0;  // with `starts`, the longest
  // For packed tokens, [batch + 1] on the device: sequence b is the rows from starts[b] to
  // starts[b + 1], and batch strides are not used. Null otherwise.
  const int32_t* starts = nullptr;
  int packed_rows = 0;  // starts[batch]
  bool packed = false;  // known before `starts` is
};

// What a mask holds in each square of kMaskCell scores, so that a kernel can skip a tile, or skip
// reading the mask. One byte of flags per cell; an axis that the mask is shared along has one cell.
constexpr int kMaskCell = 64;
enum MaskCellFlag : uint8_t { kSomeVisible = 1, kSomeBiased = 2 };

struct MaskSummary {
  uint8_t* cells = nullptr;  // contiguous [batch, heads, query_cells, key_cells]; or null
  int batch = 1;
  int heads = 1;
  int query_cells = 1;
  int key_cells = 1;
};

// probability = 2^((score - reference) * score_unit - log2_total). The two are kept apart because
// next to a huge mask value, log2_total would vanish from their sum.
struct alignas(8) SoftmaxStatistics {
  float reference;   // a score near the largest
  float log2_total;  // 0 if that score has all the weight

  // Of a query that sees nothing, or does not exist: every probability is 0.
  TILEFORMER_HOST_DEVICE static SoftmaxStatistics empty() { return {0.F, INFINITY}; }
};

struct AttentionParams {
  DType dtype = DType::kBFloat16;
  int batch = 0;
  int heads = 0;
  int heads_per_key_head = 1;
  int head_size = 0;   // of queries and keys; a multiple of kTiledHeadMultiple
  int value_size = 0;  // of values and the output; likewise
  SequenceAxis queries;
  SequenceAxis keys;
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor out;
  float scale = 1.F;
  float softcap = 0.F;           // 0 for none. With a cap, any mask is a bool one.
  const float* sinks = nullptr;  // [heads]
  Masking masking;
  MaskSummary summaries[kMaskCount];
  Dropout dropout;  // its rows are [batch, heads, queries.length], and its columns the keys
  SoftmaxStatistics* statistics = nullptr;  // see first_statistic; null in inference
  // A forward can deal a head's keys out to so many blocks. `out` and `statistics` then
  // have that many heads for each, which are merged afterwards: see partial_results.h.
  int key_splits = 1;
  // These two are for `choose_units` to set. The second takes a difference of scores, as
  // HeadMasking leaves them, to a power of two.
  bool scales_first = false;
  float score_unit = 0.F;

  // Scores stay unscaled where a positive scale can join the exponential's own factor. With a cap
  // or a bias they cannot, and they stay in natural units: finfo.min times log2(e) would overflow.
  // A bool mask must give the same bits as a bias, which unscaled scores do only for a power of
  // two.
  void choose_units(bool has_masks) {
    constexpr float kLeastScale = 1e-20F;  // a sink is divided by it
    int exponent = 0;
    const bool is_exact = std::frexp(scale, &exponent) == 0.5F;
    scales_first = softcap != 0.F || masking.has_biases() || (has_masks && !is_exact) ||
                   !(scale > kLeastScale);
    score_unit = std::numbers::log2e_v<float> * (scales_first ? 1.F : scale);
  }

  // A head's sink among those scores, or -inf.
  TILEFORMER_HOST_DEVICE float sink_score(int head) const {
    if (sinks == nullptr) return -INFINITY;
    return scales_first ? sinks[head] : sinks[head] / scale;
  }

  // See first_query_tile.
  int64_t query_tiles(int tile) const {
    return heads * (queries.packed ? int64_t{queries.packed_rows} / tile + batch
                                   : int64_t{batch} * ceil_div(queries.length, tile));
  }

  int64_t query_rows() const {
    return int64_t{heads} *
           (queries.packed ? queries.packed_rows : int64_t{batch} * queries.length);
  }
};

// What the backward needs per query: grad_score = prob * (grad_prob * grad_factor - expected_grad).
struct alignas(16) QueryTerms {
  SoftmaxStatistics statistics;
  float expected_grad;  // sum(grad_out * out), which is sum(probs * grad_probs)
  float grad_factor;    // dropout's scale

  // Where one key has all the weight, the difference above is nothing but rounding error.
  TILEFORMER_HOST_DEVICE static QueryTerms of(SoftmaxStatistics statistics, float expected_grad,
                                              float dropout_scale) {
    const float spread = statistics.log2_total == 0.F ? 0.F : 1.F;
    return {statistics, expected_grad * spread, dropout_scale * spread};
  }
};

struct AttentionBackwardParams {
  AttentionParams forward;
  HeadTensor grad_out;
  HeadTensor grad_query;
  HeadTensor grad_key;
  HeadTensor grad_value;
  // So many query heads add to each head of grad_key and grad_value. If that is fewer than share a
  // key head, these are partial gradients, which are summed afterwards.
  int heads_per_share = 1;

  TILEFORMER_HOST_DEVICE int shares() const { return forward.heads / heads_per_share; }
};

// The shape of the summary that mask `index` needs; the caller allocates its cells.
MaskSummary mask_summary_shape(const AttentionParams& params, int index);

// Fills the summaries. Both passes read them.
void launch_mask_summaries(const AttentionParams& params, cudaStream_t stream);

}  // namespace tileformer
