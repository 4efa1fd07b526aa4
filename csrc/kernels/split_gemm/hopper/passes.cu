// The passes around a split GEMM: splitting its right operand, and adding up its shares.
#include "common/launch.cuh"
#include "common/split.cuh"
#include "kernels/split_gemm/hopper/passes.h"
#include "kernels/split_gemm/hopper/tiles.cuh"

namespace tileformer::hopper {

struct SplitJobs {
  SplitOperands gemms[kMostSplitTogether];
  unsigned first_blocks[kMostSplitTogether + 1];
};

constexpr int kThreads = 256;
constexpr int kBlockColumns = kThreads / (kSplitDepth / kChunk);

// A thread takes eight terms of one column, and a warp 32 terms of eight: whole sectors, whichever
// way round the operand is stored.
__global__ void __launch_bounds__(kThreads)
    split_float32_operand(const __grid_constant__ SplitJobs jobs) {
  int job = 0;
  while (blockIdx.x >= jobs.first_blocks[job + 1]) ++job;
  const unsigned block = blockIdx.x - jobs.first_blocks[job];
  const SplitOperands& p = jobs.gemms[job];
  const SplitShape& s = p.shape;
  const unsigned blocks_across = s.column_tiles() * (s.tile_columns / kBlockColumns);
  const int run = block / blocks_across;
  const int column = block % blocks_across * kBlockColumns + threadIdx.x / 64 * 8 + threadIdx.x % 8;
  const int term_in_run = threadIdx.x / 8 % 8 * kChunk;
  const int term = run * kSplitDepth + term_in_run;
  const int count = column < s.n ? min(s.k - term, kChunk) : 0;
  await_earlier_kernels();

  float values[kChunk];
  if (p.right_transposed) {
    load_floats<false>(values, {p.right}, int64_t{column} * s.k + term, count);
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = i < count ? p.right[int64_t{term + i} * s.n + column] : 0.f;
    }
  }
  uint32_t words[kChunk / 2][kSplitParts];
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) split_pair<true>(values[2 * i], values[2 * i + 1], words[i]);

  // A narrower PartTile is the first rows of this one.
  const int offset = PartTile<128>::offset({}, {part_row(column % s.tile_columns), term_in_run});
  const int64_t first_tile = (int64_t{column / s.tile_columns} * s.runs() + run) * kSplitParts;
#pragma unroll
  for (int part = 0; part < kSplitParts; ++part) {
    uint16_t* tile =
        static_cast<uint16_t*>(p.parts) + (first_tile + part) * s.tile_columns * kSplitDepth;
    *reinterpret_cast<uint4*>(tile + offset) = {words[0][part], words[1][part], words[2][part],
                                                words[3][part]};
  }
}

// The threads of a column of the block take turns at the shares of four elements.
__global__ void __launch_bounds__(kThreads)
    add_gemm_shares(const float* products, SplitShape s, const __grid_constant__ SplitForward p) {
  const int64_t size = int64_t{s.m} * s.n;
  const int64_t first = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 4;
  float4 sum{};
  const auto add = [&](const void* source) {
    const float4 four = *static_cast<const float4*>(source);
    sum = {sum.x + four.x, sum.y + four.y, sum.z + four.z, sum.w + four.w};
  };
  await_earlier_kernels();
  if (first < size) {
#pragma unroll 4
    for (int share = threadIdx.y; share < s.shares; share += blockDim.y) {
      add(products + share * size + first);
    }
  }
  __shared__ float4 by_thread[kThreads];
  by_thread[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || first >= size) return;
  for (int turn = 1; turn < blockDim.y; ++turn) add(&by_thread[turn * blockDim.x + threadIdx.x]);
  if (p.bias != nullptr) add(p.bias + first % s.n);
  if (p.residual != nullptr) add(p.residual + first);
  *reinterpret_cast<float4*>(p.out + first) = sum;
}

size_t split_parts_bytes(const SplitShape& s) {
  return sizeof(uint16_t) * kSplitParts * kSplitDepth * s.runs() * s.tile_columns *
         s.column_tiles();
}

void launch_split_right(std::span<const SplitOperands> gemms, cudaStream_t stream) {
  require(gemms.size() <= kMostSplitTogether, "too many operands to split in one launch");
  SplitJobs jobs{};
  int64_t blocks = 0;
  for (size_t job = 0; job < gemms.size(); ++job) {
    const SplitShape& s = (jobs.gemms[job] = gemms[job]).shape;
    blocks += int64_t{s.runs()} * s.column_tiles() * (s.tile_columns / kBlockColumns);
    jobs.first_blocks[job + 1] = grid_size(blocks);
  }
  launch_kernel("split_float32_operand", split_float32_operand, {grid_size(blocks), kThreads},
                stream, jobs);
}

void launch_add_shares(const SplitOperands& p, const SplitForward& epilogue, cudaStream_t stream) {
  const SplitShape& s = p.shape;
  const int turns = s.shares > 16 ? 8 : 1;
  const int across = kThreads / turns;
  launch_kernel("add_gemm_shares", add_gemm_shares,
                {grid_size(ceil_div(int64_t{s.m} * s.n / 4, across)), dim3(across, turns)}, stream,
                p.share_products, s, epilogue);
}

}  // namespace tileformer::hopper
