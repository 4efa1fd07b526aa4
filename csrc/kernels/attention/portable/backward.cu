// The backward's order of kernels, and the two small ones around a single pass.
#include "common/fragment_store.cuh"
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/backward.cuh"

namespace tileformer::portable {
namespace {

constexpr int kSideWarps = 4;

// A warp's tile of the sums. Neighbouring warps have the same queries of the next heads. They run
// backwards, so that each kernel starts on what the last has left in L2.
struct SideTile {
  int batch, head, first_query;
  int index;

  __device__ __forceinline__ explicit SideTile(const AttentionParams& p) {
    const unsigned own = (gridDim.x - 1 - blockIdx.x) * kSideWarps + warp_index(), heads = p.heads;
    const unsigned tiles = ceil_div(p.queries.length, kSumRows);
    batch = own / heads / tiles, head = own % heads, first_query = own / heads % tiles * kSumRows;
    const bool exists = batch < p.batch && first_query < Sequence(p.queries, batch).length();
    index = exists ? first_query_tile<kSumRows>(p, batch, head) + first_query / kSumRows : -1;
  }
};

}  // namespace

template <class T>
__global__ void __launch_bounds__(kSideWarps* kWarpSize)
    attention_backward_terms(const __grid_constant__ BackwardLaunch launch) {
  await_earlier_kernels();
  const AttentionParams& p = launch.forward;
  const SideTile tile(p);
  if (tile.index < 0) return;
  const Sequence queries(p.queries, tile.batch);
  const GlobalMatrix<T> gGradOut = queries.matrix<T>(launch.grad_out, tile.head, p.value_size);
  const GlobalMatrix<T> gOut = queries.matrix<T>(p.out, tile.head, p.value_size);
  const auto row = [&](int i) { return tile.first_query + fragment_row(lane_index(), i); };
  constexpr int kAtOnce = 64;
  float expected_grads[2] = {};
  for (int column = 0; column < p.value_size; column += kAtOnce) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      expected_grads[i] +=
          dot_over_quad<kAtOnce>(gGradOut.from(0, column), gOut.from(0, column), row(i));
  }
  if (const int i = lane_index() % kQuadSize; i < 2 && row(i) < queries.length()) {
    const int64_t index = first_statistic(p, tile.batch, tile.head) + row(i);
    launch.query_terms[index] = QueryTerms::of(
        p.statistics[index], i == 0 ? expected_grads[0] : expected_grads[1], p.dropout.scale);
  }
  auto* const fours = reinterpret_cast<float4*>(launch.lanes_sums(tile.index, 0) - lane_index());
  for (int i = lane_index(); i < launch.sum_columns * kSumRows / 4; i += kWarpSize) fours[i] = {};
}

template <class T>
__global__ void __launch_bounds__(kSideWarps* kWarpSize)
    attention_backward_round(const __grid_constant__ BackwardLaunch launch) {
  await_earlier_kernels();
  const AttentionParams& p = launch.forward;
  const SideTile tile(p);
  if (tile.index < 0) return;
  const GlobalMatrix<T> target =
      Sequence(p.queries, tile.batch).matrix<T>(launch.grad_query, tile.head, p.head_size);
  using Sums = Accumulator<kSumRows, 16>;
  for (int column = 0; column < p.head_size; column += Sums::kColumns) {
    Sums sums;
    pair_with_sums(sums, 0, launch.lanes_sums(tile.index, column),
                   [](const float* from, float& sum) { sum = __ldcs(from); });
    store_fragments(sums, p.scale, target.from(tile.first_query, column));
  }
}

namespace {

size_t terms_bytes(const AttentionParams& p) {
  return round_up(sizeof(QueryTerms) * p.query_rows(), 128);
}

int sum_columns(const AttentionParams& p) {
  int columns = 0;
  with_traits<Pass::kKeyGradient>(
      p, [&]<class Traits>(Traits, auto) { columns = Traits::StreamedTile::kColumns; });
  return columns;
}

}  // namespace

size_t backward_scratch_bytes(const AttentionParams& p, bool in_one_pass) {
  return terms_bytes(p) +
         (in_one_pass ? sizeof(float) * p.query_tiles(kSumRows) * kSumRows * sum_columns(p) : 0);
}

void launch_backward(const AttentionBackwardParams& params, bool in_one_pass, void* scratch,
                     cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  BackwardLaunch launch{params, static_cast<QueryTerms*>(scratch), nullptr, sum_columns(p)};
  if (!in_one_pass)
    return launch_query_gradient(launch, stream), launch_key_gradient(launch, stream);
  launch.query_sums = reinterpret_cast<float*>(static_cast<char*>(scratch) + terms_bytes(p));
  const unsigned tiles =
      grid_size(int64_t{p.batch} * p.heads * ceil_div(p.queries.length, kSumRows));
  const LaunchShape shape{ceil_div(tiles, unsigned{kSideWarps}), kSideWarps * kWarpSize};
  with_half_type(p.dtype, [&]<class T>(T) {
    launch_kernel("attention_backward_terms", attention_backward_terms<T>, shape, stream, launch);
    launch_key_gradient(launch, stream);
    launch_kernel("attention_backward_round", attention_backward_round<T>, shape, stream, launch);
  });
}

}  // namespace tileformer::portable
