// Attention of a few new tokens over a key-value cache of INT4 or 16-bit rows.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/decode/cache_rows.h"
#include "kernels/decode/plan.h"

namespace tileformer::decode {

// Token counts and the offsets within a tile are 32-bit.
constexpr int64_t kLargestCount = 1 << 30;
constexpr int64_t kLargestTokenStride = 1 << 25;

struct AttentionParams {
  Problem problem;
  RowFormat format;
  DType dtype;  // of the queries, the output and a 16-bit cache
  float scale;
  const void* queries;  // [batch, new token, query head, head size], dense
  Rows keys;            // token strides are from the row's bytes to kLargestTokenStride
  Rows values;
  const int* lengths;  // with the new tokens; clamped to the capacity
  void* output;        // like the queries
  float* scratch;      // of scratch_floats
};

// For each output row and split: a weighted sum of values; after them all, each one's peak and
// total.
inline int64_t scratch_floats(const AttentionParams& params, const Plan& plan) {
  if (plan.splits == 1) return 0;
  return params.problem.output_rows() * plan.splits * (params.format.head_size + 2);
}

Plan plan_attention(const AttentionParams& params);
void launch_attention(const AttentionParams& params, const Plan& plan, cudaStream_t stream);

}  // namespace tileformer::decode
