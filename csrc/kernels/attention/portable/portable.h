// Tiled attention on mma.sync, for compute capability 8.0 and later.
#pragma once

#include "kernels/attention/attention.h"

namespace tileformer::portable {

void launch_forward(const AttentionParams& params, cudaStream_t stream);

// In one pass, the blocks add to the query gradient in any order. Two passes cost two more
// products, but need no float32 sums, and give the same bits on every run.
size_t backward_scratch_bytes(const AttentionParams& params, bool in_one_pass);
void launch_backward(const AttentionBackwardParams& params, bool in_one_pass, void* scratch,
                     cudaStream_t stream);

}  // namespace tileformer::portable
