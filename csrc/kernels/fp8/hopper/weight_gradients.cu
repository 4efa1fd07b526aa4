// wgmma takes FP8 from shared memory only with the sum along its rows, and here the sum is over
// tokens. But operand A may come from registers. So the wide operand stays by token, as its
// producer wrote it, and is transposed on its way there. Only the narrow one has a transposed copy.
//
// Both operands' scales vary along the sum. On that same way, each token's wide values are
// multiplied by its two scales, relative to a unit that follows the largest of each stage's tokens.
//
// The tensor cores keep about 14 bits of an FP8 sum, and would lose the later tokens. So every few
// stages, and whenever the unit moves, the sums are added to float32 totals and start afresh.
#include <algorithm>

#include "common/fp8.cuh"
#include "common/hopper/tma.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/fp8/hopper/gradient_store.cuh"
#include "kernels/fp8/hopper/gradient_tiles.cuh"

namespace tileformer::hopper {

struct GradientLaunch {
  CUtensorMap wide[kMostWeightGradients];
  CUtensorMap narrow[kMostWeightGradients];
  WeightGradientParams params;
};

namespace {

constexpr int kStages = 3;
constexpr int kMostStagesInASum = 8;
constexpr int kSharedTotals = 20;  // vectors for each thread
constexpr int kSliceTokens = 32;   // that one wgmma sums
constexpr int kSlices = kStageTokens / kSliceTokens;
constexpr int kMultiplyWarps = kBlockColumns / kWarpRows;
constexpr int kMultiplyThreads = kMultiplyWarps * kWarpSize;
constexpr int kThreads = kMultiplyThreads + kGroupThreads;
constexpr int kSharedColumns = 32;  // of a block that adds up shares

using Sums = GroupResult<kGradientTile>;

struct alignas(16) StageScales {
  uint2 factors[kStageTokens / 4];  // squared, in float16: see factors_place
  float unit;
};

struct GradientStorage {
  uint16_t wide[kStages][WideTile::kSize];
  uint16_t narrow[kStages][NarrowTile::kSize];
  float4 totals[kSharedTotals][kMultiplyThreads];
  StageScales scales[kStages];
  Ring<kStages> ring;
};

template <class Body>
__device__ __forceinline__ void for_each_item(const WeightGradientParams& p, Body body) {
#pragma unroll 1
  for (int index = blockIdx.x / kGradientClusterSize; index < p.tiles.items();
       index += gridDim.x / kGradientClusterSize) {
    GradientItem item = GradientItem::of(p, index);
    item.wide_column += blockIdx.x % kGradientClusterSize * kBlockColumns;
    body(item, index);
  }
}

// A share's sums lie in scratch as they lay in registers: this is a thread's first pair of columns.
__device__ __forceinline__ float4* share_of(const WeightGradientParams& p, int index, int rank) {
  const int64_t block = int64_t{index - p.tiles.whole} * kGradientClusterSize + rank;
  return reinterpret_cast<float4*>(p.scratch + block * kBlockColumns * kGradientTile) + threadIdx.x;
}

__device__ __forceinline__ void stream_operands(const GradientLaunch& launch) {
  GradientStorage& shared = shared_storage<GradientStorage>();
  const int rank = blockIdx.x % kGradientClusterSize;
  Ring<kStages>::Position at;
  for_each_item(launch.params, [&](const GradientItem& item, int) {
#pragma unroll 1
    for (int stage = item.first_stage; stage < item.end_stage; ++stage, at.advance()) {
      Barrier& full = shared.ring.full(at);
      const int token = stage * kStageTokens;
      shared.ring.await_empty(at);
      full.arrive_expecting(kTileBytes<WideTile> + kTileBytes<NarrowTile>);
      load_tile<WideTile>(shared.wide[at.stage], launch.wide[item.job],
                          {token, item.wide_column / 2}, full);
      broadcast_box<kGradientClusterSize>(
          shared.narrow[at.stage] + rank * NarrowBox::kSize, launch.narrow[item.job],
          {item.narrow_column + rank * NarrowBox::kRows, token / 2}, full);
    }
  });
  // The other block's warps still arrive on this one's barriers, which must outlive that.
  for (int stage = 0; stage < kStages; ++stage, at.advance()) shared.ring.await_empty(at);
}

// One warp, with four tokens for each lane.
__device__ __forceinline__ void stream_scales(const WeightGradientParams& p) {
  constexpr int kNoToken = -1000;
  constexpr int kSlack = 1;  // powers of two by which the unit may be too large, before it moves
  constexpr int kTokensAhead = 8 * kStageTokens;
  GradientStorage& shared = shared_storage<GradientStorage>();
  Ring<kStages>::Position at;
  for_each_item(p, [&](const GradientItem& item, int) {
    const WeightGradient& job = p.jobs[item.job];
    const int tokens = item.wide_column < job.wide_columns ? job.tokens : 0;
    const uint8_t* const wide =
        job.wide.exponents + item.wide_column / kFp8Group * job.wide.group_pitch;
    int of_wide[4], of_narrow[4];  // they are on their way for a whole stage
    const auto fetch = [&](int stage) {
      const int first = stage * kStageTokens + 4 * lane_index();
      if (first + kTokensAhead < tokens) prefetch_to_l2(wide + first + kTokensAhead);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        of_wide[i] = load_exponent_if(first + i < tokens, wide + first + i);
        of_narrow[i] = load_exponent_if(first + i < tokens, job.narrow_exponents + first + i);
      }
    };
    fetch(item.first_stage);
    int unit = 1;
#pragma unroll 1
    for (int stage = item.first_stage; stage < item.end_stage; fetch(++stage), at.advance()) {
      shared.ring.await_empty(at);
      int exponents[4], largest = kNoToken;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int a = of_wide[i], b = of_narrow[i];
        exponents[i] = min(a, b) == 0 ? kNoToken : a + b - kExponentBias;
        largest = max(largest, exponents[i]);
      }
      largest = __reduce_max_sync(kWholeWarp, largest);
      if (largest > unit || (largest != kNoToken && largest < unit - kSlack))
        unit = min(max(largest, 1), 2 * kExponentBias);
      const auto pair = [&](int i) {
        return pack_pair<__half>(power_of_two(2 * min(exponents[i] - unit, 0)),
                                 power_of_two(2 * min(exponents[i + 1] - unit, 0)));
      };
      StageScales& scales = shared.scales[at.stage];
      const uint32_t early = pair(0), late = pair(2);
      scales.factors[factors_place(lane_index())] =
          swaps_pairs(lane_index()) ? uint2{late, early} : uint2{early, late};
      if (lane_index() == 0) scales.unit = scale_of(unit);
      shared.ring.full(at).arrive();
    }
  });
}

// Scales the upper byte of each half of a word. Read as float16, that value's exponent field is its
// own and one bit of its mantissa. So a factor of 4^-n takes n from its exponent, and keeps a NaN.
// What falls under E4M3's normal numbers is off by under three of their steps, towards zero.
__device__ __forceinline__ uint32_t scale_upper_bytes(uint32_t word, uint32_t factors) {
  uint32_t result;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(result) : "r"(word), "r"(factors));
  return result;
}

// A thread's sums so far, in float32. Shared memory has room for most, and registers for the rest.
class Totals {
 public:
  __device__ __forceinline__ Totals() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vector(v) = {};
  }

  __device__ __forceinline__ void add(const Sums& sums, float unit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) vector(v) = plus(v, sums, unit);
  }

  // The same, with the results in place of the sums.
  __device__ __forceinline__ void finish(Sums& sums, float unit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const float4 four = plus(v, sums, unit);
      sums.at[0][2 * v] = four.x, sums.at[0][2 * v + 1] = four.y;
      sums.at[1][2 * v] = four.z, sums.at[1][2 * v + 1] = four.w;
    }
  }

 private:
  static constexpr int kVectors = Sums::kLaneColumns / 2;

  __device__ __forceinline__ float4& vector(int v) {
    return v < kSharedTotals ? shared_storage<GradientStorage>().totals[v][threadIdx.x]
                             : held_[v - kSharedTotals];
  }

  __device__ __forceinline__ float4 plus(int v, const Sums& sums, float unit) {
    const float4 old = vector(v);
    return {fmaf(sums.at[0][2 * v], unit, old.x), fmaf(sums.at[0][2 * v + 1], unit, old.y),
            fmaf(sums.at[1][2 * v], unit, old.z), fmaf(sums.at[1][2 * v + 1], unit, old.w)};
  }

  float4 held_[kVectors - kSharedTotals];
};

__device__ __forceinline__ void add_stage(Sums& sums, bool accumulate, int stage, int warp,
                                          const Turns<2>& turns) {
  using Atom = gmma::MMA_64x256x32_F32E4M3E4M3_RS_TN<>;
  GradientStorage& shared = shared_storage<GradientStorage>();
  const StageScales& scales = shared.scales[stage];
  const ByRows<uint16_t, NarrowTile> narrow(shared.narrow[stage]);
  const uint32_t address = cute::cast_smem_ptr_to_uint(
      shared.wide[stage] + WideTile::Layout{}(token_to_load(lane_index()), warp * kChunk));
  uint32_t words[kSlices][4];
  uint4 factors[kSlices];
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[s][0]), "=r"(words[s][1]), "=r"(words[s][2]), "=r"(words[s][3])
                 : "r"(address + s * kSliceTokens * kBlockColumns)
                 : "memory");
    factors[s] = reinterpret_cast<const uint4*>(scales.factors)[4 * s + lane_index() % 4];
  }
  pin(sums);

  uint32_t a[kSlices][4];
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto scaled = [&](int w, uint32_t two) {
        return scale_upper_bytes(words[s][w] << (i == 0 ? 8 : 0), two);
      };
      const unsigned bytes = upper_bytes_in_order(lane_index());
      a[s][i] = __byte_perm(scaled(0, factors[s].x), scaled(1, factors[s].y), bytes);
      a[s][2 + i] = __byte_perm(scaled(2, factors[s].z), scaled(3, factors[s].w), bytes);
    }
#pragma unroll
    for (uint32_t& word : a[s]) cute::warpgroup_fence_operand(word);
    if (s == 0) turns.take();
    cute::warpgroup_arrive();
    issue<Atom, kGradientTile>(sums, accumulate || s > 0, a[s][0], a[s][1], a[s][2], a[s][3],
                               narrow.slice(s * kSliceDepth));
  }
  cute::warpgroup_commit_batch();
  turns.pass();
  await_products(sums);
}

__device__ __forceinline__ void multiply_items(const WeightGradientParams& p, int warp) {
  GradientStorage& shared = shared_storage<GradientStorage>();
  Ring<kStages>::Position at;
  const Turns<2> turns(warp / kGroupWarps);
  for_each_item(p, [&](const GradientItem& item, int index) {
    Sums sums;
    Totals totals;
    float unit = 0.f;
    int summed = 0;  // stages
#pragma unroll 1
    for (int stage = item.first_stage; stage < item.end_stage; ++stage, at.advance(), ++summed) {
      shared.ring.await_full(at);
      const float own_unit = shared.scales[at.stage].unit;
      if (summed == kMostStagesInASum || (summed > 0 && own_unit != unit))
        totals.add(sums, unit), summed = 0;
      unit = own_unit;
      add_stage(sums, summed > 0, at.stage, warp, turns);
      __syncwarp();
      if (lane_index() < kGradientClusterSize) shared.ring.empty(at).arrive_in_block(lane_index());
    }
    totals.finish(sums, unit);
    if (index < p.tiles.whole) {
      return store_gradient(sums, p.jobs[item.job], item.wide_column + warp * kWarpRows,
                            item.narrow_column);
    }
    float4* const share = share_of(p, index, blockIdx.x % kGradientClusterSize);
#pragma unroll
    for (int j = 0; j < Sums::kLaneColumns; j += 2) {
      share[j / 2 * kMultiplyThreads] = {sums.at[0][j], sums.at[0][j + 1], sums.at[1][j],
                                         sums.at[1][j + 1]};
    }
  });
  turns.finish();
}

}  // namespace

__global__ void __cluster_dims__(kGradientClusterSize, 1, 1) __launch_bounds__(kThreads, 1)
    fp8_weight_gradients(const __grid_constant__ GradientLaunch launch) {
  constexpr int kRegistersAtLaunch = 168;
  if (threadIdx.x == 0) {
    shared_storage<GradientStorage>().ring.initialise(1 + kWarpSize,
                                                      kGradientClusterSize * kMultiplyWarps);
    publish_barriers();
  }
  cute::cluster_sync();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp < kMultiplyWarps) {
    set_register_count<232, kRegistersAtLaunch>();
    multiply_items(launch.params, warp);
  } else {
    set_register_count<40, kRegistersAtLaunch>();
    if (warp == kMultiplyWarps + 1) {
      stream_scales(launch.params);
    } else if (warp == kMultiplyWarps && cute::elect_one_sync()) {
      stream_operands(launch);
    }
  }
}

// In a fixed order. A block takes a few columns of one block's tile.
__global__ void __launch_bounds__(kMultiplyThreads)
    add_gradient_shares(const __grid_constant__ WeightGradientParams p) {
  await_earlier_kernels();
  const int index = p.tiles.whole + blockIdx.x / kGradientClusterSize,
            rank = blockIdx.x % kGradientClusterSize, column = blockIdx.y * kSharedColumns;
  GroupResult<kSharedColumns> sums;
  for (int s = 0; s < p.tiles.shares; ++s) {
    const float4* share = share_of(p, index + s * p.tiles.shared, rank);
#pragma unroll
    for (int j = 0; j < kSharedColumns / 4; j += 2) {
      const float4 four = share[(column / kChunk + j / 2) * kMultiplyThreads];
      sums.at[0][j] += four.x, sums.at[0][j + 1] += four.y;
      sums.at[1][j] += four.z, sums.at[1][j + 1] += four.w;
    }
  }
  const GradientItem item = GradientItem::of(p, index);
  store_gradient(sums, p.jobs[item.job],
                 item.wide_column + rank * kBlockColumns + warp_index() * kWarpRows,
                 item.narrow_column + column);
}

void launch_weight_gradients(const WeightGradientParams& p, cudaStream_t stream) {
  GradientLaunch launch{.params = p};
  for (int i = 0; i < kMostWeightGradients; ++i) {
    const WeightGradient& job = p.jobs[i];
    if (job.tokens == 0) continue;
    launch.wide[i] = matrix_map<WideTile>(job.wide.values, job.tokens, job.wide_columns / 2);
    launch.narrow[i] = matrix_map<NarrowBox>(job.narrow, job.narrow_columns,
                                             round_up(job.tokens, kVectorBytes) / 2);
  }
  const int clusters = std::min(p.tiles.items(), multiprocessor_count() / kGradientClusterSize);
  launch_kernel("fp8_weight_gradients", fp8_weight_gradients,
                {clusters * kGradientClusterSize, kThreads, sizeof(GradientStorage)}, stream,
                launch);
  const dim3 blocks(p.tiles.shared * kGradientClusterSize, kGradientTile / kSharedColumns);
  launch_kernel("add_gradient_shares", add_gradient_shares, {blocks, kMultiplyThreads}, stream, p);
}

}  // namespace tileformer::hopper
