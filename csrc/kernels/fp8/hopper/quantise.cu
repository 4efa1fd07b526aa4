// Each element is read once, and waits in a register for its scale.
#include <algorithm>

#include "common/dispatch.cuh"
#include "common/fp8.cuh"
#include "common/row_teams.cuh"
#include "common/warp.cuh"
#include "kernels/fp8/hopper/jobs.cuh"

namespace tileformer::hopper {
namespace {

constexpr int kRowWarps = 16;
constexpr int kHeldPacks = 4;  // a longer row than a block holds is partly read twice
constexpr int kWarpColumns = kWarpSize * kPackSize;

constexpr int kGroupRowsEach = 4;
constexpr int kGroupTeams = kStackedBlockThreads / kWarpSize;
constexpr int kGroupBlocksPerMultiprocessor = 4;

// The warps that share a row.
TILEFORMER_HOST_DEVICE int team_warps(int64_t columns) {
  int warps = 1;
  while (warps < kRowWarps && warps * kWarpColumns * kHeldPacks < columns) warps *= 2;
  return warps;
}

template <class T>
__device__ __forceinline__ void quantise_row(const RowsJob& job, const T* source, unsigned block) {
  __shared__ float by_warp[kRowWarps];
  const int warps = team_warps(job.columns), warp = warp_index(), member = warp & (warps - 1);
  const int64_t row = int64_t{block} * (kRowWarps / warps) + warp / warps;
  const int columns = row < job.rows ? job.columns : 0, step = warps * kWarpColumns;
  const int own = member * kWarpColumns + lane_index() * kPackSize;
  source += row * job.columns;

  Pack<T> held[kHeldPacks];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0, column = first + own; i < kHeldPacks; ++i, column += step)
      held[i] = Pack<T>::template load<true>(source + column, column < columns ? kPackSize : 0);
  };
  float largest = 0.f;
  int first = 0;
  for (;; first += kHeldPacks * step) {
    load(first);
#pragma unroll
    for (const Pack<T>& pack : held) largest = fmaxf(largest, largest_magnitude(pack));
    if (first + kHeldPacks * step >= columns) break;
  }
  largest = largest_in_warp(largest);
  if (warps > 1) {
    if (lane_index() == 0) by_warp[warp] = largest;
    __syncthreads();
    largest = largest_in_warp(by_warp[warp - member + (lane_index() & (warps - 1))]);
  }

  const Fp8Scale scale = Fp8Scale::for_largest(largest);
  if (own == 0 && columns > 0) job.target.exponents[row] = scale.exponent;
  uint8_t* const target = job.target.values + row * job.columns;
  for (;; load(first)) {
#pragma unroll
    for (int i = 0, column = first + own; i < kHeldPacks; ++i, column += step) {
      held[i].keep_packed();
      Pack<Fp8>(held[i], scale).store_if(column < columns, target + column);
    }
    if ((first -= kHeldPacks * step) < 0) break;
  }
}

}  // namespace

__global__ void __launch_bounds__(kRowWarps* kWarpSize, 2)
    quantise_rows(const __grid_constant__ NumberedJobs<RowsJob> jobs) {
  await_earlier_kernels();
  jobs.with_own([](const RowsJob& job, unsigned block) {
    with_elements(job.source, [&](const auto* source) { quantise_row(job, source, block); });
  });
}

// A warp keeps its columns, and strides over the rows.
template <class T>
__global__ void __launch_bounds__(kStackedBlockThreads, kGroupBlocksPerMultiprocessor)
    quantise_groups(const GroupsParams p, unsigned chunks) {
  await_earlier_kernels();
  using Packs = ThreadPacks<kGroupRowsEach, true>;
  const unsigned chunk = blockIdx.x % chunks, partial_row = blockIdx.x / chunks;
  const Packs columns(0, chunk, p.rows, p.columns);
  const int64_t group = columns.column / kFp8Group;
  const int slot = threadIdx.x % (kFp8Group / kPackSize);  // the row whose exponent it stores
  float sums[kPackSize] = {};
  for (int64_t step = last_step<kGroupRowsEach>(p.rows) - partial_row; step >= 0;
       step -= gridDim.x / chunks) {
    const Packs packs(step, chunk, p.rows, p.columns);
    Pack<T> rows[kGroupRowsEach];
    packs.load(rows, p.source.data, p.columns);
    unsigned exponent = 0;
#pragma unroll
    for (int r = 0; r < kGroupRowsEach; ++r) {
      const auto scale = Fp8Scale::for_largest(largest_in_warp(largest_magnitude(rows[r])));
      Pack<Fp8>(rows[r], scale)
          .store_if(packs.count(r) > 0, p.target.values + packs.offset(r, p.columns));
      if (slot == r) exponent = scale.exponent;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += rows[r][i];
    }
    if (slot < packs.rows && group * kFp8Group < p.columns)
      p.target.exponents[group * p.target.group_pitch + packs.first_row + slot] = exponent;
  }
  if (p.partials != nullptr) store_column_sums(sums, columns, p.partials + partial_row * p.columns);
}

__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    common_fp8_scales(const __grid_constant__ Fp8Jobs<CommonScaleJob> jobs) {
  await_earlier_kernels();
  __shared__ unsigned by_warp[kWarpSize];
  const CommonScaleJob& job = jobs.all[blockIdx.x];
  unsigned largest = 0;  // byte by byte, at first
  for (int64_t i = threadIdx.x; i < job.rows / kVectorBytes; i += blockDim.x) {
    const uint4 vector = reinterpret_cast<const uint4*>(job.exponents)[i];
    for (const unsigned word : {vector.x, vector.y, vector.z, vector.w})
      largest = __vmaxu4(largest, word);
  }
  largest = __vmaxu4(largest, largest >> 16);
  largest = __reduce_max_sync(kWholeWarp, __vmaxu4(largest, largest >> 8) & 0xff);
  if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest = __reduce_max_sync(kWholeWarp, by_warp[lane_index()]);
  if (threadIdx.x == 0) *job.exponent = largest;
}

void launch_quantise_rows(const Fp8Jobs<RowsJob>& jobs, cudaStream_t stream) {
  const NumberedJobs numbered(jobs, [](const RowsJob& job) {
    return ceil_div(job.rows, kRowWarps / team_warps(job.columns));
  });
  launch_kernel("quantise_rows", quantise_rows, {numbered.blocks, kRowWarps * kWarpSize}, stream,
                numbered);
}

int64_t groups_partial_rows(int64_t rows, int64_t columns, int multiprocessors) {
  const int resident = multiprocessors * kGroupBlocksPerMultiprocessor;
  return std::min(ceil_div(rows, kGroupTeams * kGroupRowsEach),
                  std::max<int64_t>(1, resident / ceil_div(columns, kWarpColumns)));
}

void launch_quantise_groups(const GroupsParams& p, cudaStream_t stream) {
  const unsigned chunks = grid_size(ceil_div(p.columns, kWarpColumns));
  with_half_type(p.source.dtype, [&]<class T>(T) {
    launch_kernel("quantise_groups", quantise_groups<T>,
                  {grid_size(p.partial_rows * chunks), dim3(kWarpSize, kGroupTeams)}, stream, p,
                  chunks);
  });
}

void launch_common_scales(const Fp8Jobs<CommonScaleJob>& jobs, cudaStream_t stream) {
  launch_kernel("common_fp8_scales", common_fp8_scales,
                {grid_size(jobs.count), kWarpSize * kWarpSize}, stream, jobs);
}

}  // namespace tileformer::hopper
