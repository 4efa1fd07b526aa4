// A thread adds up one element's shares. It does so in float64, since there may be hundreds.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/launch.cuh"
#include "kernels/feed_forward/feed_forward.h"

namespace tileformer::feed_forward {
namespace {

constexpr int kThreads = 256;

TILEFORMER_HOST_DEVICE int64_t elements_of(const ShareSum& job) {
  return int64_t{job.rows} * job.columns;
}

template <class T>
__device__ __forceinline__ void write(const Target& target, int64_t index, float sum) {
  T& element = static_cast<T*>(target.data)[index];
  element = target.add ? static_cast<float>(element) + sum : sum;
}

}  // namespace

__global__ void __launch_bounds__(kThreads)
    feed_forward_sums(const __grid_constant__ ShareSumParams p) {
  await_earlier_kernels();
  int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int number = 0;
  while (number < p.job_count && index >= elements_of(p.jobs[number])) {
    index -= elements_of(p.jobs[number++]);
  }
  if (number == p.job_count) return;
  const ShareSum& job = p.jobs[number];

  double sum = 0;
#pragma unroll 8
  for (int share = 0; share < job.count; ++share) {
    sum += job.shares[share * elements_of(job) + index];
  }
  if (job.transpose) index = index % job.columns * job.rows + index / job.columns;
  switch (job.target.dtype) {
    case DType::kFloat32: return write<float>(job.target, index, sum);
    case DType::kBFloat16: return write<__nv_bfloat16>(job.target, index, sum);
    case DType::kFloat16: return write<__half>(job.target, index, sum);
  }
}

void launch_share_sums(const ShareSumParams& p, cudaStream_t stream) {
  int64_t elements = 0;
  for (int i = 0; i < p.job_count; ++i) elements += elements_of(p.jobs[i]);
  launch_kernel("feed_forward_sums", feed_forward_sums,
                {grid_size(ceil_div(elements, kThreads)), kThreads}, stream, p);
}

}  // namespace tileformer::feed_forward
