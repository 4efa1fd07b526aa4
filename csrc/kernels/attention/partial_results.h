// Putting together the results of blocks that divided one head's work, in a fixed order.
#pragma once

#include "kernels/attention/attention.h"

namespace tileformer {

// `parts` are the forward's params, with key_splits. `statistics` may be null.
void launch_merge_splits(const AttentionParams& parts, const HeadTensor& out,
                         SoftmaxStatistics* statistics, cudaStream_t stream);

// Each head of the target is the sum of `count` neighbouring heads of the source. Rows need no
// alignment. The source's type is the target's, or float32.
struct HeadSumParams {
  int64_t batch = 0;
  int64_t heads = 0;  // of the target
  int64_t rows = 0;
  int64_t size = 0;
  int count = 0;
  DType source_dtype = DType::kFloat32;
  DType target_dtype = DType::kFloat32;
  HeadTensor source;
  HeadTensor target;
};

void launch_sum_heads(const HeadSumParams& params, cudaStream_t stream);

}  // namespace tileformer
