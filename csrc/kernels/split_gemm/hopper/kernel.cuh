// A resident block has a producer, which streams in the left operand as float32 and the right one
// as parts, and two warpgroups with 64 rows of the tile each. The groups take turns at the tensor
// cores: while one's products run, the other splits its next rows, or finishes its tile.
//
// The tensor cores truncate each time they add, so an error grows with the number of additions to a
// large sum. A run therefore starts from zero, has its small products first, and is then added to
// the total by ordinary arithmetic.
#pragma once

#include <algorithm>

#include "common/hopper/group_mma.cuh"
#include "common/hopper/tma.cuh"
#include "common/launch.cuh"
#include "common/split.cuh"
#include "kernels/split_gemm/hopper/passes.h"
#include "kernels/split_gemm/hopper/tiles.cuh"

namespace tileformer::hopper {

constexpr int kSplitWarps = kSplitTileRows / kWarpRows;
constexpr int kSplitThreads = kSplitWarps * kWarpSize;  // without the producer's group
constexpr int kLeftStages = 2;
constexpr int kRightStages = 3;

template <int kColumns>
struct RunOfParts {
  __nv_bfloat16 parts[kSplitParts][PartTile<kColumns>::kSize];
};

template <int kColumns>
struct SplitStorage {
  uint16_t left[kLeftStages][LeftTile<false>::kSize];
  RunOfParts<kColumns> right[kRightStages];
  Ring<kLeftStages> left_ring;
  Ring<kRightStages> right_ring;
};

struct SplitLaunch : SplitOperands {
  CUtensorMap left_map;

  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) const {
#pragma unroll 1
    for (int index = blockIdx.x; index < SplitWork::count(shape); index += gridDim.x) {
      body(SplitWork::at(shape, index));
    }
  }
};

// Where a lane's sums lie in the product.
struct LanePlace {
  const SplitShape& shape;
  int share;
  TileCoordinate warp_corner;

  __device__ __forceinline__ int row(int i) const {
    return warp_corner.row + split_row(lane_index(), i);
  }
  __device__ __forceinline__ int column(int j) const {
    return warp_corner.column + split_column(lane_index(), j);
  }
};

template <int kColumns, bool kTransposed>
__device__ __forceinline__ void stream_runs(const SplitLaunch& launch) {
  auto& shared = shared_storage<SplitStorage<kColumns>>();
  Ring<kLeftStages>::Position left;
  Ring<kRightStages>::Position right;
  launch.for_each_work([&](const SplitWork& work) {
    const auto* gRuns = static_cast<const RunOfParts<kColumns>*>(launch.parts) +
                        int64_t{work.corner.column / kColumns} * launch.shape.runs();
#pragma unroll 1
    for (int run = work.first_run; run < work.end_run; ++run, left.advance(), right.advance()) {
      const int k = run * kSplitDepth;
      shared.left_ring.await_empty(left);
      shared.left_ring.full(left).arrive_expecting(kTileBytes<LeftTile<kTransposed>>);
      load_tile<LeftTile<kTransposed>>(shared.left[left.stage], launch.left_map,
                                       kTransposed ? TileCoordinate{k, 2 * work.corner.row}
                                                   : TileCoordinate{work.corner.row, 2 * k},
                                       shared.left_ring.full(left));
      shared.right_ring.await_empty(right);
      shared.right_ring.full(right).arrive_expecting(sizeof(RunOfParts<kColumns>));
      load_object(shared.right[right.stage], gRuns[run], shared.right_ring.full(right));
    }
  });
}

using LeftParts = RegisterOperand<__nv_bfloat16, kSplitDepth>[kSplitParts];

template <bool kTransposed>
__device__ __forceinline__ void split_left(LeftParts& parts, const uint16_t* tile, int warp) {
#pragma unroll
  for (int eight = 0; eight < kSplitDepth / 8; ++eight) {
    const auto read = [&](int which) {
      return *reinterpret_cast<const float2*>(
          tile + left_pair_offset<kTransposed>(warp, lane_index(), eight, which));
    };
    const float2 first = read(0), second = read(1);
    uint32_t words[2][kSplitParts];
    split_pair<false>(first.x, kTransposed ? second.x : first.y, words[0]);
    split_pair<false>(kTransposed ? first.y : second.x, second.y, words[1]);
#pragma unroll
    for (int part = 0; part < kSplitParts; ++part) {
      parts[part].word(0, eight) = words[0][part], parts[part].word(1, eight) = words[1][part];
    }
  }
}

template <int kColumns>
__device__ __forceinline__ void start_run(GroupResult<kColumns>& sums, LeftParts& left,
                                          const RunOfParts<kColumns>& right) {
  const auto multiply = [&](SplitPart of_left, SplitPart of_right, bool accumulate = true) {
    issue_from_registers(sums, left[of_left],
                         ByRows<__nv_bfloat16, PartTile<kColumns>>(right.parts[of_right]),
                         accumulate);
  };
  cute::warpgroup_arrive();
  multiply(kLowPart, kHighPart, false);
  multiply(kHighPart, kLowPart);
  multiply(kMiddlePart, kMiddlePart);
  multiply(kMiddlePart, kHighPart);
  multiply(kHighPart, kMiddlePart);
  multiply(kHighPart, kHighPart);
  cute::warpgroup_commit_batch();
}

// The lane's sums by plain multiply-adds from global memory, which is many times slower.
template <bool kTransposed, int kColumns>
__device__ __forceinline__ void recompute(GroupResult<kColumns>& totals, const SplitOperands& p,
                                          const SplitWork& work, const LanePlace& place) {
  const SplitShape& s = p.shape;
  const int64_t row_stride = kTransposed ? 1 : s.k, left_step = kTransposed ? s.m : 1;
  const int64_t column_stride = p.right_transposed ? s.k : 1;
  const int64_t right_step = p.right_transposed ? 1 : s.n;
  constexpr int kLast = GroupResult<kColumns>::kLaneColumns - 1;
#pragma unroll 1
  for (int j = 0; j <= kLast; ++j) {
    const float* gColumn = p.right + min(place.column(j), s.n - 1) * column_stride;
    const auto gRow = [&](int i) { return p.left + min(place.row(i), s.m - 1) * row_stride; };
    float2 total{};
#pragma unroll 1
    for (int run = work.first_run; run < work.end_run; ++run) {
      float2 sum{};
#pragma unroll 8
      for (int k = run * kSplitDepth; k < min((run + 1) * kSplitDepth, s.k); ++k) {
        sum.x += gRow(0)[k * left_step] * gColumn[k * right_step];
        sum.y += gRow(1)[k * left_step] * gColumn[k * right_step];
      }
      total.x += sum.x, total.y += sum.y;
    }
    // Registers take no run-time index, so each result enters at the end and moves down.
    totals.for_each([&](int i, int from, float& value) {
      value = from < kLast ? totals.at[i][from + 1] : i == 0 ? total.x : total.y;
    });
  }
}

template <int kColumns>
__device__ __forceinline__ bool all_finite(GroupResult<kColumns>& totals) {
  float zeros[2][2] = {};
  totals.for_each([&](int i, int j, float total) { zeros[i][j % 2] += total * 0.f; });
  return zeros[0][0] + zeros[0][1] + zeros[1][0] + zeros[1][1] == 0.f;
}

// The turn at the tensor cores, as two named barriers.
__device__ __forceinline__ void await_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kSplitThreads) : "memory");
}

__device__ __forceinline__ void pass_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(kSplitThreads) : "memory");
}

template <int kColumns, class Epilogue>
__device__ __forceinline__ void multiply_runs(const SplitLaunch& launch, const Epilogue& epilogue,
                                              int warp) {
  auto& shared = shared_storage<SplitStorage<kColumns>>();
  const int group = warp / kGroupWarps;
  Ring<kLeftStages>::Position left;
  Ring<kRightStages>::Position right;
  if (group == 1) pass_turn(group);
  launch.for_each_work([&](const SplitWork& work) {
    GroupResult<kColumns> totals;
#pragma unroll 1
    for (int run = work.first_run; run < work.end_run; ++run) {
      LeftParts parts;
      shared.left_ring.await_full(left);
      split_left<Epilogue::kLeftTransposed>(parts, shared.left[left.stage], warp);
      for (auto& part : parts) pin(part);
      // An arrival can overtake ordinary loads, and TMA would then refill the stage under them.
      fence_for_async_proxy();
      shared.left_ring.release(left);

      GroupResult<kColumns> sums(Unwritten{});
      shared.right_ring.await_full(right);
      await_turn(group);
      start_run(sums, parts, shared.right[right.stage]);
      pass_turn(group);
      await_products(sums, parts[kHighPart], parts[kMiddlePart], parts[kLowPart]);
      shared.right_ring.release(right);
      totals.for_each(
          [&](int i, int j, float& total) { total += sums.at[i][j] * kUndoSplitScales; });
    }
    const LanePlace place{
        launch.shape, work.share, {work.corner.row + warp * kWarpRows, work.corner.column}};
    if (!all_finite(totals)) recompute<Epilogue::kLeftTransposed>(totals, launch, work, place);
    __syncwarp();
    epilogue.finish(totals, place);
  });
  if (group == 0) await_turn(group);
}

// `Epilogue` has `kLeftTransposed`, and `finish(GroupResult<kColumns>&, const LanePlace&)`.
template <int kColumns, class Epilogue>
__global__ void __launch_bounds__(kSplitThreads + kGroupThreads, 1)
    split_gemm(const __grid_constant__ SplitLaunch launch,
               const __grid_constant__ Epilogue epilogue) {
  constexpr int kRegistersAtLaunch = 168;
  auto& shared = shared_storage<SplitStorage<kColumns>>();
  if (threadIdx.x == 0) {
    shared.left_ring.initialise(1, kSplitThreads);
    shared.right_ring.initialise(1, kSplitThreads);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp < kSplitWarps) {
    set_register_count<232, kRegistersAtLaunch>();
    multiply_runs<kColumns>(launch, epilogue, warp);
  } else {
    set_register_count<40, kRegistersAtLaunch>();
    if (warp == kSplitWarps && cute::elect_one_sync()) {
      stream_runs<kColumns, Epilogue::kLeftTransposed>(launch);
    }
  }
}

template <class Epilogue>
void launch_with_epilogue(const SplitOperands& p, const Epilogue& epilogue, cudaStream_t stream) {
  constexpr bool kTransposed = Epilogue::kLeftTransposed;
  const SplitShape& s = p.shape;
  const SplitLaunch launch{
      p, matrix_map<LeftTile<kTransposed>>(p.left, kTransposed ? s.k : s.m,
                                           int64_t{2} * (kTransposed ? s.m : s.k))};
  const dim3 blocks(std::min(SplitWork::count(s), multiprocessor_count()));
  const auto launch_width = [&]<int kColumns>() {
    launch_kernel("split_gemm", split_gemm<kColumns, Epilogue>,
                  {blocks, kSplitThreads + kGroupThreads, sizeof(SplitStorage<kColumns>)}, stream,
                  launch, epilogue);
  };
  s.tile_columns == 64 ? launch_width.template operator()<64>()
                       : launch_width.template operator()<128>();
}

}  // namespace tileformer::hopper
