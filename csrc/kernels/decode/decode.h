// Attention of a few new tokens over a key-value cache of INT4 or 16-bit rows.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/decode/cache_rows.h"
#include "kernels/decode/plan.h"

namespace tileformer::decode {

// The offsets within a tile are 32-bit.
constexpr int64_t kLargestTokenStride = 1 << 25;

// Added to the scores, and read as [batch, query head, new token, position].
struct ScoreBias {
  AnyVector values;
  int64_t strides[4];
  int positions;
};

struct AttentionParams {
  Problem problem;
  RowFormat format;
  DType dtype;  // of the queries and a 16-bit cache
  float scale;
  const void* queries;  // [batch, new token, query head, head size], dense
  Rows keys;            // token strides are from the row's bytes to kLargestTokenStride
  Rows values;
  const int* lengths;  // with the new tokens; clamped to the capacity, unless the rows wrap
  void* output;        // like the queries, with only a head's first `output_size` elements
  DType output_dtype;
  int output_size;  // a multiple of 4
  float* scratch;   // of scratch_floats

  // Any of these may be absent, or 0. They apply in this order.
  const float* shifts;  // for each output row, added to its products with the keys
  float softcap;
  ScoreBias bias;
  AnyVector sinks;  // for each query head
};

// For each output row and split: a weighted sum of values; after them all, each one's peak and
// total.
inline int64_t scratch_floats(const AttentionParams& params, const Plan& plan) {
  if (plan.splits == 1) return 0;
  return params.problem.output_rows() * plan.splits * (params.format.head_size + 2);
}

// On each multiprocessor of the current device.
int resident_blocks(const AttentionParams& params);

Plan plan_attention(const AttentionParams& params, Gpu gpu);
void launch_attention(const AttentionParams& params, const Plan& plan, cudaStream_t stream);

}  // namespace tileformer::decode
