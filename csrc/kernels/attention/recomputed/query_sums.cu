// A sink has no value, so its gradient is the sum over its head's queries of
// -probability * sum(grad_out * out).
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"
#include "kernels/attention/recomputed/recomputed.h"
#include "kernels/attention/saved_softmax.cuh"
#include "kernels/attention/scheduler.cuh"

namespace tileformer {

constexpr int kRowsOfBlock = 32;
constexpr int kSinkThreads = kWarpSize * kWarpSize;

// What is later subtracted from numbers close to it is summed in more bits than T has.
template <class T>
using WiderThan = std::conditional_t<std::is_same_v<T, float>, double, float>;

template <class T>
__global__ void __launch_bounds__(kRowsOfBlock* kQuadSize)
    attention_expected_grads(const __grid_constant__ AttentionParams p, const HeadTensor grad_out,
                             float* expected_grads) {
  await_earlier_kernels();
  const BlockPlace place(p.heads, ceil_div(p.queries.length, kRowsOfBlock));
  const Sequence queries(p.queries, place.batch);
  const int row = place.tile * kRowsOfBlock + threadIdx.x / kQuadSize;
  const int columns = row < queries.length() ? p.value_size : 0;
  WiderThan<T> sum = 0;
  for (int column = threadIdx.x % kQuadSize * kPackSize; column < columns;
       column += kQuadSize * kPackSize) {
    const auto read = [&](const HeadTensor& tensor) {
      return Pack<T>::template load<false>(
          queries.matrix<T>(tensor, place.head, 0).from(row, column).data,
          min(columns - column, kPackSize));
    };
    const Pack<T> left = read(grad_out), right = read(p.out);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum += WiderThan<T>{left[i]} * right[i];
  }
  sum += __shfl_xor_sync(kWholeWarp, sum, 1);
  sum += __shfl_xor_sync(kWholeWarp, sum, 2);
  if (row < queries.length() && threadIdx.x % kQuadSize == 0)
    expected_grads[first_statistic(p, place.batch, place.head) + row] = sum;
}

// A block for each head. Its threads form teams that are as wide as the mean sequence asks.
template <class T>
__global__ void __launch_bounds__(kSinkThreads)
    attention_sink_gradient(const __grid_constant__ AttentionParams p, const float* expected_grads,
                            float* grad_sinks, int team_size) {
  await_earlier_kernels();
  const int head = blockIdx.x;
  const float sink = p.sink_score(head);
  WiderThan<T> sum = 0;
  for (int batch = threadIdx.x / team_size; batch < p.batch; batch += kSinkThreads / team_size) {
    const int64_t first = first_statistic(p, batch, head);
    const int length = Sequence(p.queries, batch).length();
#pragma unroll 4
    for (int row = threadIdx.x % team_size; row < length; row += team_size) {
      sum -= SavedSoftmax<T>(p.statistics[first + row]).probability(sink, p.score_unit) *
             expected_grads[first + row];
    }
  }
  const auto add = [](auto a, auto b) { return a + b; };
  __shared__ WiderThan<T> by_warp[kWarpSize];
  sum = reduce_over_warp(sum, add);
  if (lane_index() == 0) by_warp[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = reduce_over_warp(by_warp[lane_index()], add);
  if (threadIdx.x == 0) grad_sinks[head] = sum;
}

void launch_expected_grads(const AttentionParams& p, const HeadTensor& grad_out,
                           float* expected_grads, cudaStream_t stream) {
  const int64_t blocks = int64_t{p.batch} * p.heads * ceil_div(p.queries.length, kRowsOfBlock);
  with_type(p.dtype, [&]<class T>(T) {
    launch_kernel("attention_expected_grads", attention_expected_grads<T>,
                  {grid_size(blocks), kRowsOfBlock * kQuadSize}, stream, p, grad_out,
                  expected_grads);
  });
}

void launch_sink_gradient(const AttentionParams& p, const float* expected_grads, float* grad_sinks,
                          cudaStream_t stream) {
  int team_size = 1;
  while (team_size < kSinkThreads && int64_t{team_size} * p.batch * p.heads < p.query_rows())
    team_size *= 2;
  with_type(p.dtype, [&]<class T>(T) {
    launch_kernel("attention_sink_gradient", attention_sink_gradient<T>,
                  {grid_size(p.heads), kSinkThreads}, stream, p, expected_grads, grad_sinks,
                  team_size);
  });
}

}  // namespace tileformer
