// Passes over whole heads: into a cache, and back out of INT4 rows.
#include <algorithm>

#include "common/dispatch.cuh"
#include "common/divisor.h"
#include "common/launch.cuh"
#include "common/warp.cuh"
#include "kernels/decode/row_writer.cuh"

namespace tileformer::decode {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLanePacks = 2;  // which share the cost of a group's header
constexpr int kLaneElements = kLanePacks * kPackSize;

// A warp takes one head for a run of tokens, as many at a turn as it has rows. A sequence's warps
// go through the heads of the queries, the keys and the values, and then on to the next run.
struct AppendWarps {
  Divisor sequence_blocks;
  Divisor heads;  // of all kinds
  int turns;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    append_kv(const __grid_constant__ AppendParams params, const AppendWarps warps) {
  const CacheWrite& cache = params.cache;
  const RowLanes<kLanePacks> lanes(cache.format.head_size);
  const int sequence = warps.sequence_blocks.quotient(blockIdx.x);
  const int warp = warps.sequence_blocks.remainder(blockIdx.x) * kWarps + warp_index();
  int head = warps.heads.remainder(warp), kind = kQueries;
  while (head >= cache.heads[kind]) head -= cache.heads[kind++];
  const int tokens = static_cast<int>(params.tokens), step = lanes.row_of(kWarpSize);
  const int first = warps.heads.quotient(warp) * warps.turns * step;
  const int end = min(first + warps.turns * step, tokens), own = lanes.row_of(lane_index());
  const char* source =
      params.sources[kind].at(sequence, first + own, head) + lanes.first_element() * sizeof(T);
  const int64_t source_step = step * params.sources[kind].token_stride;

  Pack<T> fetched[kLanePacks];
  const auto fetch = [&](int token) {
#pragma unroll
    for (int pack = 0; pack < kLanePacks; ++pack) {
      const bool is_there =
          token < end && lanes.first_element() + pack * kPackSize < params.source_size;
      fetched[pack] = Pack<T>::template load<true>(
          reinterpret_cast<const T*>(source) + pack * kPackSize, is_there ? kPackSize : 0);
    }
    source += source_step;
  };
  await_earlier_kernels();
  fetch(first + own);
  const Growth growth{cache.lengths != nullptr ? cache.lengths[sequence] : 0,
                      params.counts != nullptr ? params.counts[sequence] : tokens};
  HeadWriter<kLanePacks> writer(cache, kind, sequence, head, growth);

  // The next row is on its way while one is worked on.
#pragma unroll 1
  for (int turn = first; turn < end; turn += step) {
    const int token = turn + own;
    Elements<kLanePacks> x;
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) x[i] = fetched[i / kPackSize][i % kPackSize];
    fetch(token + step);
    writer.write(x, token, token - (tokens - growth.count), token < end);
  }

  if (cache.lengths == nullptr) return;
  __syncthreads();
  if (threadIdx.x == 0) growth.announce(cache, sequence, warps.sequence_blocks.value());
}

// The rotation is orthonormal, so it is the centre that is turned, not the query that is turned
// back.
__global__ void __launch_bounds__(kThreads)
    centre_shifts(const __grid_constant__ ShiftParams params) {
  const CacheWrite& cache = params.cache;
  const int size = cache.format.head_size, heads = cache.heads[kQueries];
  const RowLanes<kLanePacks> lanes(size);
  const int64_t rows = params.batch * params.tokens * heads;
  const int64_t own = int64_t{blockIdx.x} * lanes.row_of(kThreads) + lanes.row_of(threadIdx.x);
  const int64_t row = min(own, rows - 1);
  const int64_t key_head = row / (params.tokens * heads) * cache.heads[kKeys] +
                           row % heads / (heads / cache.heads[kKeys]);
  await_earlier_kernels();
  admit_next_kernel();
  Elements<kLanePacks> query, centre;
  const auto load_query = [&]<class T>(T) {
    query.load(reinterpret_cast<const T*>(cache.targets[kQueries].data) + row * size,
               lanes.first_element(), size);
  };
  cache.dtype == DType::kFloat16 ? load_query(__half{}) : load_query(__nv_bfloat16{});
  centre.load(cache.centres + key_head * size, lanes.first_element(), size);
  if (cache.rotate) rotate(centre, lanes);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) sum = fmaf(query[i], centre[i], sum);
  for (int distance = 1; distance < lanes.count; distance *= 2)
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (own < rows && lanes.own == 0) params.shifts[row] = sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_kv(const DequantizeParams params) {
  const auto [size, groups] = params.format;
  const int lanes = size / kPackSize, lane = threadIdx.x & (lanes - 1);
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = thread / lanes;
  if (row >= params.rows) return;
  await_earlier_kernels();
  const auto* words = static_cast<const uint32_t*>(params.source) + row * (groups + lanes);
  const uint32_t header = words[lane * groups / lanes], codes = words[groups + lane];
  float x[kPackSize];
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    x[i] = fmaf(codes >> (4 * i) & kLargestCode, unpack_pair<__half>(header, false),
                unpack_pair<__half>(header, true));
    // The scale was rounded up, which can carry the top code just past float16's range.
    if (std::is_same_v<T, __half> && x[i] > kLargestHalf) x[i] = kLargestHalf;
  }
  Pack<T>(x).template store<true>(static_cast<T*>(params.target) + thread * kPackSize, kPackSize);
}

void launch_append(const AppendParams& params, cudaStream_t stream) {
  constexpr int kWarpsToFill = 1 << 14;  // any GPU, several times over
  constexpr int kMostTurns = 16;
  const int* const heads = params.cache.heads;
  const int all_heads = heads[kQueries] + heads[kKeys] + heads[kValues];
  if (params.batch == 0 || params.tokens == 0 || all_heads == 0) return;
  const int64_t all_turns =
      ceil_div(params.tokens, kWarpSize * kLaneElements / params.cache.format.head_size);
  const int turns = static_cast<int>(
      std::clamp<int64_t>(params.batch * all_heads * all_turns / kWarpsToFill, 1, kMostTurns));
  const int64_t warps = ceil_div(all_turns, turns) * all_heads;
  require(std::max(params.tokens, warps) <= kLargestCount,
          "a sequence has too many new tokens and heads for one call");
  const int blocks = static_cast<int>(ceil_div(warps, kWarps));
  with_type(params.source_dtype, [&]<class T>(T) {
    launch_kernel("append_kv", append_kv<T>, {grid_size(params.batch * blocks), kThreads}, stream,
                  params, AppendWarps{Divisor(blocks), Divisor(all_heads), turns});
  });
}

void launch_shifts(const ShiftParams& params, cudaStream_t stream) {
  const int64_t threads = params.batch * params.tokens * params.cache.heads[kQueries] *
                          params.cache.format.head_size / kLaneElements;
  launch_kernel("centre_shifts", centre_shifts, {grid_size(ceil_div(threads, kThreads)), kThreads},
                stream, params);
}

void launch_dequantize(const DequantizeParams& params, cudaStream_t stream) {
  const int64_t blocks = ceil_div(params.rows * params.format.head_size / kPackSize, kThreads);
  with_type(params.dtype, [&]<class T>(T) {
    launch_kernel("dequantize_kv", dequantize_kv<T>, {grid_size(blocks), kThreads}, stream, params);
  });
}

}  // namespace tileformer::decode
