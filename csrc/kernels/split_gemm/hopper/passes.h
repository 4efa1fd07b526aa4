// The passes before and after a split GEMM, and the scratch that they share with it.
#pragma once

#include "kernels/split_gemm/hopper/split_gemm.h"

namespace tileformer::hopper {

// Fills the start of the scratch with the right operand's parts, as the GEMM's shared memory will
// hold them, and with zeros past its edges.
void launch_split_right(const SplitOperands& operands, cudaStream_t stream);

// The rest of the scratch: a product for each share, laid out like the result.
float* share_products(const SplitOperands& operands);

// out = their sum, in a fixed order, with the epilogue's bias and residual.
void launch_add_shares(const SplitOperands& operands, const SplitForward& epilogue,
                       cudaStream_t stream);

}  // namespace tileformer::hopper
