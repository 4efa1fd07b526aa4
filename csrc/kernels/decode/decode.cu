// Plans and launches decode attention, and merges its splits in a fixed order.
#include <algorithm>
#include <bit>

#include "common/launch.cuh"
#include "kernels/decode/kernel_choice.h"
#include "kernels/decode/partial.cuh"

namespace tileformer::decode {

constexpr char kName[] = "decode_attention";
constexpr int kMergeThreads = 128;
constexpr int kLaneSplits = 8;  // that a lane has in flight

// Four elements of a row are shared among 2^lane_bits neighbouring lanes, which take turns at the
// splits.
__global__ void __launch_bounds__(kMergeThreads)
    merge_attention_splits(const AttentionParams params, const Plan plan, int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const int64_t first =
      ((int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) >> lane_bits) * kPartialWidth;
  const int size = params.format.head_size, element = first & (size - 1);
  const int64_t row = first >> (__ffs(size) - 1);
  const bool exists = row < params.problem.output_rows();
  const SplitParts parts(params, plan.splits, row);

  // The attention kernel does not write the lengths, and has waited for whatever did.
  const int64_t sequence = row / (params.problem.kv_heads * params.problem.query_rows());
  const int length = exists ? length_of(params, sequence) : 0;
  const int used = plan.used_splits(params.problem.tile_count(length, plan.tile_tokens));
  if (plan.admits_early) admit_next_kernel();
  await_earlier_kernels();

  Partial sum;
  for (int split = lane; split < used; split += kLaneSplits * lanes) {
    Partial fetched[kLaneSplits];
#pragma unroll
    for (int i = 0; i < kLaneSplits; ++i) {
      if (split + i * lanes < used) fetched[i] = parts.read(split + i * lanes, element);
    }
#pragma unroll
    for (const Partial& part : fetched) sum.add(part);
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const auto other = [&](float own) { return __shfl_down_sync(kWholeWarp, own, distance); };
    sum.add({{other(sum.weighting.peak), other(sum.weighting.total)},
             {other(sum.sums.x), other(sum.sums.y), other(sum.sums.z), other(sum.sums.w)}});
  }
  if (exists && lane == 0) sum.write_output(params, row, element);
}

namespace {

KernelChoice choose_kernel(const AttentionParams& params) {
  return params.format.groups == 0 ? half_kernel(params) : int4_kernel(params);
}

}  // namespace

int resident_blocks(const AttentionParams& params) {
  const KernelChoice choice = choose_kernel(params);
  const auto* kernel = reinterpret_cast<const void*>(choice.kernel);
  allow_shared_bytes(kName, kernel, choice.shared_bytes);
  int resident = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                 &resident, kernel, kBlockWarps * kWarpSize, choice.shared_bytes),
             kName);
  return std::max(resident, 1);
}

Plan plan_attention(const AttentionParams& params, Gpu gpu) {
  return make_plan(params.problem, choose_kernel(params).shape, gpu);
}

void launch_attention(const AttentionParams& params, const Plan& plan, cudaStream_t stream) {
  const Problem& problem = params.problem;
  require(!problem.wraps || (problem.capacity % kRingMultiple == 0 &&
                             problem.window <= problem.capacity + 1 - problem.new_tokens),
          "a ring of cached rows must be whole tiles, and hold each new token's window");
  const KernelChoice choice = choose_kernel(params);
  launch_kernel(
      kName, choice.kernel,
      {grid_size(plan.blocks(params.problem)), plan.block_warps() * kWarpSize, choice.shared_bytes},
      stream, params, plan);
  if (plan.splits == 1) return;
  const unsigned lanes = std::min(ceil_div(plan.splits, kLaneSplits), kWarpSize);
  const int lane_bits = std::bit_width(lanes - 1);
  const int64_t threads = params.problem.output_rows() * params.format.head_size / kPartialWidth
                          << lane_bits;
  launch_kernel("merge_attention_splits", merge_attention_splits,
                {grid_size(ceil_div(threads, kMergeThreads)), kMergeThreads}, stream, params, plan,
                lane_bits);
}

}  // namespace tileformer::decode
