// Tiled attention, which never stores the scores:
//
//   out = dropout(softmax(scale * query @ key^T + masks)) @ value
//
// A query with no visible key gets zeros.
#pragma once

#include <cuda_runtime_api.h>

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
};

// What a mask holds in each square of kMaskCell scores, so that a kernel can skip a tile, or skip
// reading the mask. One byte of flags per cell; an axis that the mask is shared along has one cell.
constexpr int kMaskCell = 64;
enum MaskCellFlag : uint8_t { kSomeVisible = 1, kSomeBiased = 2 };

struct MaskSummary {
  uint8_t* cells = nullptr;  // contiguous [batch, heads, query_cells, key_cells]
  int batch = 1;
  int heads = 1;
  int query_cells = 1;
  int key_cells = 1;
};

// probability = 2^((score - largest) * score_unit - log2_total). The two are kept apart because
// next to a huge mask value, log2_total would vanish from their sum.
struct alignas(8) SoftmaxStatistics {
  float largest;
  float log2_total;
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
  Masking masking;
  MaskSummary summaries[kMaskCount];
  Dropout dropout;  // its rows are [batch, heads, queries.length], and its columns the keys
  SoftmaxStatistics* statistics = nullptr;  // [batch, heads, queries.length]; null in inference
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
  // The portable kernels' scratch, [batch, heads, queries.length].
  QueryTerms* query_terms = nullptr;
};

// The shape of the summary that mask `index` needs; the caller allocates its cells.
MaskSummary mask_summary_shape(const AttentionParams& params, int index);

// Fills the summaries. Both passes read them.
void launch_mask_summaries(const AttentionParams& params, cudaStream_t stream);

// The kernels on mma.sync, for compute capability 8.0 and later.
namespace portable {

void launch_forward(const AttentionParams& params, cudaStream_t stream);

// The backward is these two, in this order.
void launch_query_gradient(const AttentionBackwardParams& params, cudaStream_t stream);
void launch_key_gradient(const AttentionBackwardParams& params, cudaStream_t stream);

}  // namespace portable
}  // namespace tileformer
