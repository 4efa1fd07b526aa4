// The key-value cache's ops. Tensors are [batch, token, head, :]; `groups` is 0 for 16-bit rows.
// The Python callers check shapes, dtypes and devices, since their stock path needs the same
// checks.
#pragma once

#include "ops/tensors.h"

namespace tileformer {

Tensor quantize_kv(const Tensor& input, int groups);
Tensor dequantize_kv(const Tensor& rows, int head_size, int groups, ScalarType dtype);

// Any number of new tokens.
Tensor decode_attention(const Tensor& queries, const Tensor& key_cache, const Tensor& value_cache,
                        const Tensor& lengths, int groups, double scale);

// One layer of a KVCache, whose tensors are aligned as the kernels need. See AppendParams.
struct CacheLayer {
  Tensor keys;
  Tensor values;
  Tensor lengths;
  Tensor arrivals;
  MaybeTensor centres;
  int groups;
  bool rotate;
};

// Returns the queries as decode_attention needs them for this cache: rotated, dense and in `dtype`.
MaybeTensor append_kv(const CacheLayer& cache, const MaybeTensor& queries, const Tensor& keys,
                      const Tensor& values, const MaybeTensor& counts, ScalarType dtype);

}  // namespace tileformer
