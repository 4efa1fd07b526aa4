// Writing cache rows, and reading INT4 rows back.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/decode/cache_rows.h"

namespace tileformer::decode {

enum HeadKind : uint8_t { kQueries, kKeys, kValues, kHeadKinds };

// Where new tokens' heads go. A head is padded with zeros to the format's size.
struct CacheWrite {
  RowFormat format;
  DType dtype;               // of the queries and of 16-bit rows
  Rows targets[kHeadKinds];  // queries keep their token's place
  int heads[kHeadKinds];
  bool rotate;           // queries and keys, by the orthonormal Hadamard matrix
  const float* centres;  // [batch, head, the format's size], taken off keys first; or null

  // With no lengths, rows keep their token's place. Otherwise they follow the sequence's last, and
  // its length grows. If they do not fit, it is left as it was and its queries become NaN.
  int* lengths;
  int64_t capacity;
  bool wraps;          // see Problem
  unsigned* arrivals;  // [batch] zeros, which are zeros again afterwards
};

struct AppendParams {
  CacheWrite cache;
  int64_t batch;
  int64_t tokens;
  DType source_dtype;
  int source_size;           // of a head; a multiple of 8
  Rows sources[kHeadKinds];  // 16-byte aligned
  const int* counts;         // a sequence keeps only its last so many tokens; or null
};

void launch_append(const AppendParams& params, cudaStream_t stream);

// A softmax is blind to the centre, but a cap and a sink are not. This gives each query's product
// with it.
struct ShiftParams {
  CacheWrite cache;  // whose dense queries have been written
  int64_t batch;
  int64_t tokens;
  float* shifts;
};

void launch_shifts(const ShiftParams& params, cudaStream_t stream);

struct DequantizeParams {
  int64_t rows;
  RowFormat format;
  DType dtype;
  const void* source;  // dense, like the target
  void* target;
};

void launch_dequantize(const DequantizeParams& params, cudaStream_t stream);

}  // namespace tileformer::decode
