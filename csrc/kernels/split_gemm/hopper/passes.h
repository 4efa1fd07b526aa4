// The pass after a split GEMM whose sums were shared among blocks.
#pragma once

#include "kernels/split_gemm/hopper/split_gemm.h"

namespace tileformer::hopper {

// out = the sum of the shares' products, in a fixed order, with the epilogue's bias and residual.
void launch_add_shares(const SplitOperands& operands, const SplitForward& epilogue,
                       cudaStream_t stream);

}  // namespace tileformer::hopper
