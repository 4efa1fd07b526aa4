// A block takes 32 columns of one job. Its warps stride over the rows, and then the first warp adds
// their sums. Both are in float64, so that a long sum gains no rounding error here.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "common/integer.h"
#include "common/launch.cuh"
#include "kernels/reduce/column_sums.h"

namespace tileformer {

constexpr int kWarps = 16;

__global__ void __launch_bounds__(kWarps* kWarpSize)
    column_sums(const __grid_constant__ ColumnSumParams p) {
  await_earlier_kernels();
  const ColumnSumJob& job = p.jobs[blockIdx.y];
  const int64_t first_column = int64_t{blockIdx.x} * kWarpSize;
  if (first_column >= job.width) return;
  const int64_t column = first_column + threadIdx.x;

  double sum = 0;
  const auto add_rows = [&](auto element) {
    const auto* partials = static_cast<const decltype(element)*>(job.partials.data);
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < job.rows; row += kWarps) {
      sum += static_cast<float>(partials[row * job.width + column]);
    }
  };
  if (column < job.width) {
    switch (job.partials.dtype) {
      case DType::kFloat32: add_rows(float{}); break;
      case DType::kBFloat16: add_rows(__nv_bfloat16{}); break;
      case DType::kFloat16: add_rows(__half{}); break;
    }
  }
  __shared__ double by_warp[kWarps][kWarpSize];
  by_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= job.width) return;

#pragma unroll
  for (int i = 1; i < kWarps; ++i) sum += by_warp[i][threadIdx.x];
  const auto total = static_cast<float>(sum);
  switch (job.dtype) {
    case DType::kFloat32: static_cast<float*>(job.sums)[column] = total; break;
    case DType::kBFloat16: static_cast<__nv_bfloat16*>(job.sums)[column] = total; break;
    case DType::kFloat16: static_cast<__half*>(job.sums)[column] = total; break;
  }
}

void launch_column_sums(const ColumnSumParams& p, cudaStream_t stream) {
  int64_t widest = 0;
  for (int i = 0; i < p.job_count; ++i) widest = std::max(widest, p.jobs[i].width);
  if (widest == 0) return;
  const dim3 grid(grid_size(ceil_div(widest, kWarpSize)), p.job_count);
  launch_kernel("column_sums", column_sums, {grid, dim3(kWarpSize, kWarps)}, stream, p);
}

}  // namespace tileformer
