// alpha * a @ b on [..., rows, columns] tensors, each optionally transposed.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

Tensor batched_product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                       double alpha);

}  // namespace tileformer
