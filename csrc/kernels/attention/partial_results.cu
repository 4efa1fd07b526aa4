#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/math.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"
#include "kernels/attention/partial_results.h"
#include "kernels/attention/saved_softmax.cuh"
#include "kernels/attention/scheduler.cuh"

namespace tileformer {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;

// A warp for each query. Its lanes lie along the row in a power of two, and then across the splits.
template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_merge_splits(const __grid_constant__ AttentionParams p, const HeadTensor out,
                           SoftmaxStatistics* statistics) {
  await_earlier_kernels();
  const BlockPlace place(p.heads, ceil_div(p.queries.length, kWarps));
  const Sequence queries(p.queries, place.batch);
  const int query = place.tile * kWarps + warp_index(), lane = lane_index();
  if (query >= queries.length()) return;
  const int first_part = place.head * p.key_splits;
  const SoftmaxStatistics* parts =
      p.statistics + first_statistic(p.queries, p.heads * p.key_splits, place.batch, first_part);
  const auto part = [&](int split) {
    return SavedSoftmax<T>(parts[int64_t{split} * queries.length() + query]);
  };

  float reference = -INFINITY;
  for (int split = lane; split < p.key_splits; split += kWarpSize)
    reference = fmaxf(reference, part(split).reference());
  reference = reduce_over_warp(reference, Max{});

  const int packs = ceil_div(p.value_size, kPackSize), width = 1 << (32 - __clz(packs - 1));
  const int column = lane % width * kPackSize,
            count = max(min(p.value_size - column, kPackSize), 0);
  constexpr bool kWhole = sizeof(T) == 2;
  float total = 0.f;
  for (int split = lane; split < p.key_splits; split += kWarpSize)
    total += part(split).total_below(reference, p.score_unit);
  total = reduce_over_warp(total, Sum{});
  float sums[kPackSize] = {};
#pragma unroll 4
  for (int split = lane / width; split < p.key_splits; split += kWarpSize / width) {
    const auto values = Pack<T>::template load<kWhole>(
        queries.matrix<T>(p.out, first_part + split, 0).from(query, column).data, count);
    const float weight =
        total == 0.f ? 0.f : part(split).total_below(reference, p.score_unit) / total;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] += weight * values[i];
  }
  for (int distance = width; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (lane >= width) return;
  Pack<T>(sums).template store<kWhole>(
      queries.matrix<T>(out, place.head, 0).from(query, column).data, count);
  if (lane > 0 || statistics == nullptr) return;
  statistics[first_statistic(p, place.batch, place.head) + query] =
      SavedSoftmax<T>::statistics(reference, total);
}

// `ways` neighbouring lanes, a power of two, share each pack of the target.
template <class Source, class Target>
__global__ void __launch_bounds__(kThreads)
    attention_sum_heads(const HeadSumParams p, unsigned ways) {
  await_earlier_kernels();
  const int64_t packs = ceil_div(p.size, kPackSize);
  const int64_t index = int64_t{blockIdx.x} * (kThreads / ways) + threadIdx.x / ways,
                all_rows = index / packs;
  const int64_t all_heads = all_rows / p.rows, batch = all_heads / p.heads;
  const int64_t column = (index - all_rows * packs) * kPackSize;
  const auto offset = [&](const HeadTensor& tensor, int64_t head) {
    return batch * tensor.batch_stride + head * tensor.head_stride +
           (all_rows - all_heads * p.rows) * tensor.row_stride + column;
  };
  const int64_t head = all_heads - batch * p.heads;
  const int count = batch < p.batch ? min(p.size - column, int64_t{kPackSize}) : 0;
  const Source* source = static_cast<Source*>(p.source.data) + offset(p.source, head * p.count);
  float sums[kPackSize] = {};
#pragma unroll 4
  for (int part = threadIdx.x % ways; part < p.count; part += ways) {
    const auto values =
        Pack<Source>::template load<false>(source + part * p.source.head_stride, count);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] += values[i];
  }
  for (unsigned distance = 1; distance < ways; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (threadIdx.x % ways > 0) return;
  Pack<Target>(sums).template store<false>(
      static_cast<Target*>(p.target.data) + offset(p.target, head), count);
}

void launch_merge_splits(const AttentionParams& p, const HeadTensor& out,
                         SoftmaxStatistics* statistics, cudaStream_t stream) {
  const unsigned blocks =
      grid_size(int64_t{p.batch} * p.heads * ceil_div(p.queries.length, kWarps));
  with_type(p.dtype, [&]<class T>(T) {
    launch_kernel("attention_merge_splits", attention_merge_splits<T>, {blocks, kThreads}, stream,
                  p, out, statistics);
  });
}

void launch_sum_heads(const HeadSumParams& p, cudaStream_t stream) {
  const int64_t packs = p.batch * p.heads * p.rows * ceil_div(p.size, kPackSize);
  constexpr int kPartsOfLane = 8;
  unsigned ways = 1;
  while (ways < kWarpSize && 2 * ways * kPartsOfLane <= p.count) ways *= 2;
  with_type_pair(p.target_dtype, p.source_dtype, [&]<class Target, class Source>(Target, Source) {
    launch_kernel("attention_sum_heads", attention_sum_heads<Source, Target>,
                  {grid_size(ceil_div(packs * ways, kThreads)), kThreads}, stream, p, ways);
  });
}

}  // namespace tileformer
