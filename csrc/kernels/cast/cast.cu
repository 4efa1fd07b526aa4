// The jobs' blocks are numbered one job after the other; a thread converts one pack.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/cast/cast.h"

namespace tileformer {
namespace {

constexpr int kThreads = 256;

TILEFORMER_HOST_DEVICE int64_t blocks_of(const CastJob& job) {
  return ceil_div(job.count, kThreads * kPackSize);
}

}  // namespace

template <class Target>
__global__ void __launch_bounds__(kThreads) cast_operands(const __grid_constant__ CastParams p) {
  await_earlier_kernels();
  int64_t block = blockIdx.x;
  const CastJob* job = p.jobs;
  while (block >= blocks_of(*job)) block -= blocks_of(*job++);

  const int64_t first = (block * kThreads + threadIdx.x) * kPackSize;
  if (first >= job->count) return;
  const int count = min(job->count - first, int64_t{kPackSize});
  float values[kPackSize];
  load_floats<false>(values, job->source, first, count);
  Pack<Target>(values).template store<false>(static_cast<Target*>(job->target) + first, count);
}

void launch_cast(const CastParams& p, cudaStream_t stream) {
  int64_t blocks = 0;
  for (int i = 0; i < p.job_count; ++i) blocks += blocks_of(p.jobs[i]);
  if (blocks == 0) return;
  with_type(p.target_dtype, [&](auto target) {
    launch_kernel("cast_operands", cast_operands<decltype(target)>, {grid_size(blocks), kThreads},
                  stream, p);
  });
}

}  // namespace tileformer
