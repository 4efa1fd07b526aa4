// Tiled attention on wgmma and TMA, for compute capability 9.0. No length may be 0.
#pragma once

#include "kernels/attention/attention.h"

namespace tileformer::hopper {

constexpr int kLargestHead = 128;

size_t forward_scratch_bytes(const AttentionParams& params);
void launch_forward(const AttentionParams& params, void* scratch, cudaStream_t stream);

// If `repeatable`, the result is the same bit for bit on every run, at some cost for long
// sequences. Otherwise the query gradient of those is summed with atomics.
size_t backward_scratch_bytes(const AttentionParams& params, bool repeatable);
void launch_backward(const AttentionBackwardParams& params, bool repeatable, void* scratch,
                     cudaStream_t stream);

}  // namespace tileformer::hopper
