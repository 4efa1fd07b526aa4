// The head transforms. By token is [batch, length, parts * heads * size], or with its first two
// axes swapped unless `batch_first`; by head is [parts, batch, heads, length, size].
#pragma once

#include "ops/tensors.h"

namespace tileformer {

Tensor to_heads(const Tensor& by_token, int64_t heads, int64_t parts, const MaybeTensor& bias,
                bool batch_first);

Tensor to_tokens(const Tensor& by_head, bool batch_first);

}  // namespace tileformer
