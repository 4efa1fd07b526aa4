// Decode attention. Each team of warps streams its own tiles through its own stages of shared
// memory, with an online softmax, so that a team of one never waits for another warp. The block
// then adds up its teams' parts in a fixed order.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/launch.cuh"
#include "kernels/decode/atoms.cuh"
#include "kernels/decode/kernel_choice.h"
#include "kernels/decode/partial.cuh"
#include "kernels/decode/tile_stream.cuh"

namespace tileformer::decode {

template <class Products>
struct Traits {
  using Tile = typename Products::Tile;
  static constexpr int kWarpRows = 4 * Products::kLaneRows;
  static constexpr int kStageBytes = 2 * Tile::kBytes;  // keys, then values
  static constexpr int kTeamBytes = 2 * kStageBytes;    // a third stage was no faster
  static constexpr int kSharedBudget = 99 * 1024;       // what every supported GPU gives a block
  static constexpr int kMostTeams = kBlockWarps * kTeamBytes <= kSharedBudget ? kBlockWarps : 2;
  static constexpr int kSharedBytes = kMostTeams * kTeamBytes;

  // As many as leave a lane the registers for its sums, its queries and its copies.
  static constexpr int kBlocksPerMultiprocessor = kWarpRows * Tile::kSize > 1024             ? 2
                                                  : kWarpRows == 8 && Tile::kRowBytes <= 128 ? 4
                                                                                             : 3;

  // Takes the stages' place once the tiles are done.
  struct Parts {
    alignas(16) float sums[kBlockWarps * kWarpRows][Tile::kSize + kPartialWidth];
    Weighting weightings[kBlockWarps * kWarpRows];
  };
  static_assert(sizeof(Parts) <= kSharedBytes && kSharedBytes <= kSharedBudget);
};

// Turns a tile's scores into weights. Each lane keeps the total of its own tokens.
template <class Products>
__device__ __forceinline__ void weigh(typename Products::Scores& scores,
                                      Weighting (&weightings)[Products::kLaneRows],
                                      Products& products) {
  float highest[Products::kLaneRows];
  bool outgrown = false;
#pragma unroll
  for (int row = 0; row < Products::kLaneRows; ++row) {
    highest[row] = scores[0][row];
#pragma unroll
    for (int slot = 1; slot < Products::Tile::kSlots; ++slot) {
      highest[row] = fmaxf(highest[row], scores[slot][row]);
    }
    outgrown |= highest[row] - weightings[row].peak > kPeakSlack;
  }
  if (__any_sync(kWholeWarp, outgrown)) {
#pragma unroll
    for (int row = 0; row < Products::kLaneRows; ++row) {
      const float peak = fmaxf(weightings[row].peak, reduce_over_tokens(highest[row], Max{}));
      const float factor = fast_exp2(weightings[row].peak - peak);
      weightings[row] = {peak, weightings[row].total * factor};
      products.rescale(row, factor);
    }
  }
#pragma unroll
  for (auto& slot : scores) {
#pragma unroll
    for (int row = 0; row < Products::kLaneRows; ++row) {
      slot[row] = fast_exp2(slot[row] - weightings[row].peak);
      weightings[row].total += slot[row];
    }
  }
}

// Which of its warp's query rows a lane's row is.
__device__ __forceinline__ int row_in_warp(int lane_row) {
  return fragment_column(lane_index(), lane_row);
}

template <class Products>
__device__ __forceinline__ void hide_unseen_tokens(typename Products::Scores& scores,
                                                   const Problem& problem, int first_row,
                                                   int tokens_left) {
#pragma unroll
  for (int row = 0; row < Products::kLaneRows; ++row) {
    const int horizon = problem.horizon(tokens_left, first_row + row_in_warp(row));
#pragma unroll
    for (int slot = 0; slot < Products::Tile::kSlots; ++slot) {
      const int ahead = horizon - Products::Tile::token(lane_quad(), slot);
      if (ahead <= 0 || ahead > problem.window) scores[slot][row] = -INFINITY;
    }
  }
}

// The shift, the cap and the bias. Scores are in powers of two.
template <class Products>
__device__ __forceinline__ void alter_scores(typename Products::Scores& scores,
                                             const AttentionParams& params, int sequence,
                                             int kv_head, int first_row, int first_token) {
  const Problem& problem = params.problem;
  const auto& [biases, strides, positions] = params.bias;
  const float cap = params.softcap * kLog2E;
#pragma unroll
  for (int row = 0; row < Products::kLaneRows; ++row) {
    const int query_row = min(first_row + row_in_warp(row), problem.query_rows() - 1);
    const int token = problem.new_token(query_row);
    const int head = (kv_head - token) * problem.head_ratio + query_row;
    const float shift = params.shifts == nullptr
                            ? 0.f
                            : params.shifts[problem.output_row(sequence, kv_head, query_row)];
    const int64_t first = sequence * strides[0] + head * strides[1] + token * strides[2];
#pragma unroll
    for (int slot = 0; slot < Products::Tile::kSlots; ++slot) {
      const int position = first_token + Products::Tile::token(lane_quad(), slot);
      float& score = scores[slot][row];
      score = fmaf(shift, params.scale * kLog2E, score);
      if (cap > 0) score = cap * tanh_for<__half>(score * fast_reciprocal(cap));
      if (position < positions)
        score = fmaf(load_float(biases, first + position * strides[3]), kLog2E, score);
    }
  }
}

// Adds up the slices of each head, and writes the output or this split's part of it.
template <class Products>
__device__ __forceinline__ void write_block(const typename Traits<Products>::Parts& parts,
                                            const AttentionParams& params, const Plan& plan,
                                            const BlockWork& work) {
  constexpr int kRowThreads = Products::Tile::kSize / kPartialWidth;
  const int element = threadIdx.x % kRowThreads * kPartialWidth;
  const int rows = min(plan.team_rows, params.problem.query_rows() - work.first_row);
#pragma unroll 1
  for (int i = threadIdx.x / kRowThreads; i < plan.block_heads * rows;
       i += blockDim.x / kRowThreads) {
    const int head = i & (plan.block_heads - 1), row = i >> (__ffs(plan.block_heads) - 1);
    Partial sum;
#pragma unroll 1
    for (int slice = 0; slice < plan.slices; ++slice) {
      const int at = (slice * plan.block_heads + head) * plan.team_rows + row;
      sum.add({parts.weightings[at], *reinterpret_cast<const float4*>(&parts.sums[at][element])});
    }
    const int64_t output_row =
        params.problem.output_row(work.sequence, work.first_head + head, work.first_row + row);
    if (plan.splits == 1) {
      sum.write_output(params, output_row, element);
    } else {
      SplitParts(params, plan.splits, output_row).write(work.split, element, sum);
    }
  }
}

template <class Products>
__global__ void __launch_bounds__(kBlockWarps* kWarpSize,
                                  Traits<Products>::kBlocksPerMultiprocessor)
    decode_attention(const AttentionParams params, const Plan plan) {
  using Shape = Traits<Products>;
  using Tile = typename Products::Tile;
  extern __shared__ __align__(16) char shared[];
  const Problem& problem = params.problem;
  const BlockWork work = plan.work(blockIdx.x);
  const int warp = warp_index();
  const int team = warp >> (__ffs(plan.team_warps) - 1);  // these counts are powers of two
  const Member member{warp & (plan.team_warps - 1), plan.team_warps};
  const int head = work.first_head + (team & (plan.block_heads - 1));
  const int slice = team >> (__ffs(plan.block_heads) - 1);
  const int first_row = work.first_row + member.index * Shape::kWarpRows;
  const TileStream<Tile> keys(params.keys, work.sequence, head, member);
  const TileStream<Tile> values(params.values, work.sequence, head, member);
  char* const stages = shared + team * Shape::kTeamBytes;

  await_earlier_kernels();
  if (plan.admits_early) admit_next_kernel();
  const int length = length_of(params, work.sequence);
  const int first_key = problem.first_key(length), first_tile = first_key / Tile::kTokens;
  TileRange tiles = plan.tiles(problem.tile_count(length, Tile::kTokens), work.split);
  tiles.first += first_tile, tiles.end += first_tile;
  if (tiles.first >= tiles.end && plan.splits > 1) return;

  // The position in a ring's first row, when the first tile was written. The last may be a lap on.
  const int lap =
      problem.wraps ? first_tile * Tile::kTokens / problem.capacity * problem.capacity : 0;

  // Start the first copies, and fetch the queries meanwhile.
  const auto start_copies = [&](int tile, int stage) {
    if (tile >= tiles.end) return;
    const uint32_t target = cute::cast_smem_ptr_to_uint(stages) + stage * Shape::kStageBytes;
    const int position = tile * Tile::kTokens;
    const int row = position - lap - (position - lap < problem.capacity ? 0 : problem.capacity);
    keys.start(target, row, first_key - position, length - position);
    values.start(target + Tile::kBytes, row, first_key - position, length - position);
  };
  start_copies(tiles.first + slice, 0);
  Products products(keys, values);
#pragma unroll
  for (int block = 0; block < Shape::kWarpRows / 8; ++block) {
    // Spare rows repeat the last one, and are never written.
    const int row = min(first_row + 8 * block + lane_quad(), problem.query_rows() - 1);
    const int64_t first = problem.output_row(work.sequence, head, row) * (Tile::kSize / 2);
    products.load_queries(block, static_cast<const uint32_t*>(params.queries) + first, params);
  }

  // Teams on neighbouring heads share cache lines, so they too keep in step.
  const bool in_step = plan.team_warps > 1 || plan.slices == 1;
  Weighting weightings[Products::kLaneRows];
  for (int round = tiles.first, stage = 0; round < tiles.end; round += plan.slices, stage ^= 1) {
    cute::cp_async_wait<0>();
    in_step ? __syncthreads() : __syncwarp();
    const int tile = round + slice;
    start_copies(tile + plan.slices, stage ^ 1);
    if (tile >= tiles.end || first_row >= problem.query_rows()) continue;

    const char* landed = stages + stage * Shape::kStageBytes;
    typename Products::Scores scores;
    products.score(scores, landed);
    const int tokens_left = length - tile * Tile::kTokens;
    if (params.shifts != nullptr || params.softcap > 0 || params.bias.positions > 0)
      alter_scores<Products>(scores, params, work.sequence, head, first_row, tile * Tile::kTokens);
    if (problem.horizon(tokens_left, 0) < Tile::kTokens || tokens_left > problem.window)
      hide_unseen_tokens<Products>(scores, problem, first_row, tokens_left);
    weigh(scores, weightings, products);
    products.accumulate(scores, landed + Tile::kBytes);
  }

  admit_next_kernel();
  __syncthreads();
  auto& parts = *reinterpret_cast<typename Shape::Parts*>(shared);
#pragma unroll
  for (int row = 0; row < Products::kLaneRows; ++row) {
    const int at = warp * Shape::kWarpRows + row_in_warp(row);
    products.for_each_sum(row, [&](int element, float sum) { parts.sums[at][element] = sum; });
    const float total = reduce_over_tokens(weightings[row].total, Sum{});
    if (lane_quad() == 0) parts.weightings[at] = {weightings[row].peak, total};
  }
  __syncthreads();
  write_block<Products>(parts, params, plan, work);
}

template <class Products>
KernelChoice describe_kernel() {
  using Shape = Traits<Products>;
  return {decode_attention<Products>,
          {Products::Tile::kTokens, Shape::kWarpRows, Shape::kMostTeams},
          Shape::kSharedBytes};
}

// Calls `describe(head size, blocks of eight query rows in a warp)`, with constants.
template <class Describe>
KernelChoice with_warp_shape(const AttentionParams& params, Describe describe) {
  const bool wide = params.problem.query_rows() > 8;
  const cute::Int<1> one;
  const cute::Int<2> two;
  switch (params.format.head_size) {
    case 64: return wide ? describe(cute::Int<64>{}, two) : describe(cute::Int<64>{}, one);
    case 128: return wide ? describe(cute::Int<128>{}, two) : describe(cute::Int<128>{}, one);
    default:
      require(params.format.head_size == 256, "decode attention takes head sizes 64, 128 and 256");
      return describe(cute::Int<256>{}, one);
  }
}

}  // namespace tileformer::decode
