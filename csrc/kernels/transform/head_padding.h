// Copies 16-bit heads between any strides and contiguous rows that are padded with zeros, for the
// tiled kernels, which take only rows of whole, aligned vectors.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace tileformer {

struct HeadPaddingParams {
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t length = 0;
  int size = 0;
  int padded_size = 0;
  void* strided = nullptr;  // [batch, heads, length, size], with these strides and then 1
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  void* padded = nullptr;  // contiguous [batch, heads, length, padded_size]
};

void launch_pad_heads(const HeadPaddingParams& params, cudaStream_t stream);
void launch_unpad_heads(const HeadPaddingParams& params, cudaStream_t stream);

}  // namespace tileformer
