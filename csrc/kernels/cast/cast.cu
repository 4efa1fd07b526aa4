// The jobs' blocks are numbered one job after the other; a thread converts one pack.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/cast/cast.h"

namespace tileformer {
namespace {

constexpr int kThreads = 256;

// The source's tile, for a block that transposes. A thread still reads one pack, and writes one.
constexpr int kTileRows = 64;
constexpr int kTileColumns = kThreads * kPackSize / kTileRows;

int64_t blocks_of(const CastJob& job) {
  if (job.source_columns == 0) return ceil_div(job.count, kThreads * kPackSize);
  return ceil_div(job.count / job.source_columns, kTileRows) *
         ceil_div(job.source_columns, kTileColumns);
}

__device__ __forceinline__ int in_pack(int64_t remaining) {
  return max(int64_t{0}, min(remaining, int64_t{kPackSize}));
}

template <class Target>
__device__ __forceinline__ void transpose_tile(const CastJob& job, int64_t block) {
  __shared__ float tile[kTileRows][kTileColumns + 1];
  const int64_t columns = job.source_columns, rows = job.count / columns;
  const int64_t across = ceil_div(columns, kTileColumns);
  const int64_t top = block / across * kTileRows, left = block % across * kTileColumns;
  float values[kPackSize];

  int row = threadIdx.x * kPackSize / kTileColumns, column = threadIdx.x * kPackSize % kTileColumns;
  load_floats<false>(values, job.source, (top + row) * columns + left + column,
                     top + row < rows ? in_pack(columns - left - column) : 0);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) tile[row][column + i] = values[i];
  __syncthreads();

  column = threadIdx.x * kPackSize / kTileRows, row = threadIdx.x * kPackSize % kTileRows;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = tile[row + i][column];
  Pack<Target>(values).template store<false>(
      static_cast<Target*>(job.target) + (left + column) * rows + top + row,
      left + column < columns ? in_pack(rows - top - row) : 0);
}

}  // namespace

struct BlockEnds {
  unsigned of_job[CastParams::kMostJobs];
};

template <class Target>
__global__ void __launch_bounds__(kThreads)
    cast_operands(const __grid_constant__ CastParams p, const __grid_constant__ BlockEnds ends) {
  await_earlier_kernels();
  int index = 0;
  while (blockIdx.x >= ends.of_job[index]) ++index;
  const CastJob* job = p.jobs + index;
  const int64_t block = blockIdx.x - (index == 0 ? 0 : ends.of_job[index - 1]);
  if (job->source_columns != 0) return transpose_tile<Target>(*job, block);

  const int64_t first = (block * kThreads + threadIdx.x) * kPackSize;
  if (first >= job->count) return;
  const int count = in_pack(job->count - first);
  float values[kPackSize];
  load_floats<false>(values, job->source, first, count);
  Pack<Target>(values).template store<false>(static_cast<Target*>(job->target) + first, count);
}

void launch_cast(const CastParams& p, cudaStream_t stream) {
  int64_t blocks = 0;
  BlockEnds ends{};
  for (int i = 0; i < p.job_count; ++i) ends.of_job[i] = grid_size(blocks += blocks_of(p.jobs[i]));
  if (blocks == 0) return;
  with_type(p.target_dtype, [&](auto target) {
    launch_kernel("cast_operands", cast_operands<decltype(target)>, {grid_size(blocks), kThreads},
                  stream, p, ends);
  });
}

}  // namespace tileformer
