// Writing cache rows, and reading INT4 rows back.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/decode/cache_rows.h"

namespace tileformer::decode {

// Rows of `source_dtype`, 16-byte aligned, and where they go. No heads, no work.
struct RowTransfer {
  Rows source;
  Rows target;
  int64_t heads;
};

struct AppendParams {
  int64_t batch;
  int64_t tokens;
  RowFormat format;
  DType source_dtype;
  DType target_dtype;  // of the queries and of 16-bit rows
  RowTransfer keys;
  RowTransfer values;
  RowTransfer queries;   // keep their token's place
  bool rotate;           // queries and keys, by the orthonormal Hadamard matrix
  const float* centres;  // [batch, head, head size], taken off keys first; or null

  // With no lengths, rows keep their token's place. Otherwise they follow the sequence's last, and
  // its length grows. If they do not fit, it is left as it was and its queries become NaN.
  int* lengths;
  int64_t capacity;
  const int* counts;   // a sequence keeps only its last so many tokens; or null
  unsigned* arrivals;  // [batch] zeros, which are zeros again afterwards
};

void launch_append(const AppendParams& params, cudaStream_t stream);

struct DequantizeParams {
  int64_t rows;
  RowFormat format;
  DType dtype;
  const void* source;  // dense, like the target
  void* target;
};

void launch_dequantize(const DequantizeParams& params, cudaStream_t stream);

}  // namespace tileformer::decode
