// Tiled attention for float32, on the tensor cores of compute capability 8.0 and later, at
// float32's own accuracy. Head sizes are exact here, and rows need no alignment.
#pragma once

#include <cstddef>

#include "kernels/attention/attention.h"

namespace tileformer::portable::float32 {

constexpr int kLargestHead = 128;  // beyond it, a warp's gradients outgrow its registers

void launch_forward(const AttentionParams& params, cudaStream_t stream);

// `params.query_terms` is not used. Unless `repeatable`, the order of a query gradient's sum
// varies.
size_t backward_scratch_bytes(const AttentionParams& params);
void launch_backward(const AttentionBackwardParams& params, bool repeatable, void* scratch,
                     cudaStream_t stream);

}  // namespace tileformer::portable::float32
