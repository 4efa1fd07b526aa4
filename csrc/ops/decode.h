// The key-value cache's ops. Tensors are [batch, token, head, :]; `groups` is 0 for 16-bit rows.
// The Python callers check shapes, dtypes and devices, since their stock path needs the same
// checks.
#pragma once

#include "kernels/decode/cache_rows.h"
#include "ops/masks.h"

namespace tileformer {

Tensor quantize_kv(const Tensor& input, int groups);
Tensor dequantize_kv(const Tensor& rows, int head_size, int groups, ScalarType dtype);

// Any number of new tokens.
Tensor decode_attention(const Tensor& queries, const Tensor& key_cache, const Tensor& value_cache,
                        const Tensor& lengths, int groups, double scale);

// One layer of a KVCache, whose tensors are aligned as the kernels need. See CacheWrite.
struct CacheLayer {
  Tensor keys;
  Tensor values;
  Tensor lengths;
  Tensor arrivals;
  MaybeTensor centres;
  int groups;
  bool rotate;
  bool wraps;

  decode::RowFormat format() const;

  // Of its 16-bit rows; or with groups, of queries that come in `given`.
  ScalarType query_dtype(ScalarType given) const;
};

// Returns the queries as decode_attention needs them for this cache: rotated, dense and in `dtype`.
MaybeTensor append_kv(const CacheLayer& cache, const MaybeTensor& queries, const Tensor& keys,
                      const Tensor& values, const MaybeTensor& counts, ScalarType dtype);

// decode_attention for those queries. A window or a cap of 0 is none. The bias broadcasts to
// [batch, head, new token, position].
Tensor attend_cache(const CacheLayer& cache, const Tensor& queries, double scale, int64_t window,
                    double softcap, const MaybeTensor& sinks, const MaybeTensor& bias);

// How such a bias is read, for [batch, heads, new tokens].
layer::MaskLayout layout_of_bias(const Tensor& bias, const std::array<int64_t, 3>& sizes);

}  // namespace tileformer
