// A block owns a tile of the sums, and goes through the tiles of scores that add up to it. With P
// the probabilities and D the dropout factors, each of those is either
//
//   weights     = D * P
//   grad_scores = P * (D * (grad_out @ value^T) - sum(grad_out * out))
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/attention/dropout_tile.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/recomputed/row_products.cuh"
#include "kernels/attention/saved_softmax.cuh"

namespace tileformer {
namespace {

constexpr int kTile = kScoreSumTile;

template <class T>
constexpr int kBlocksEach = sizeof(T) == 2 ? 3 : 2;

template <class T>
union Storage {
  struct {
    PanelPair<T> of_scores, of_grads;
    DropoutTile<kTile, kTile> keep_bits;
  } in;
  float sums[kTile][kTile + 8];  // on their way out
};

template <class T, bool kOfGradient>
__device__ __forceinline__ void add_tile(WarpScores& sums, Storage<T>& shared,
                                         const ScoreSumParams& params, int batch, int head,
                                         int first_query, int first_key) {
  const AttentionParams& p = params.forward;
  const Sequence queries(p.queries, batch), keys(p.keys, batch);
  const HeadMasking<T> masking(p, batch, head, queries.length(), keys.length());
  const Span own_queries{first_query, first_query + kTile}, own_keys{first_key, first_key + kTile};
  if (!masking.reaches(own_queries, own_keys)) return;
  const TileNeeds needs = masking.needs(own_queries, own_keys);
  if (needs == kSkipTile) return;

  const unsigned lane = lane_index();
  const int warp_row = threadIdx.x / kWarpSize * WarpScores::kRows;
  SavedSoftmax<T> softmax[WarpScores::kLaneRows];
  float expected_grad[WarpScores::kLaneRows] = {};
#pragma unroll
  for (int i = 0; i < WarpScores::kLaneRows; ++i) {
    const int query = first_query + warp_row + fragment_row(lane, i);
    if (query >= queries.length()) continue;
    const int64_t index = first_statistic(p, batch, head) + query;
    softmax[i] = SavedSoftmax<T>(p.statistics[index]);
    if (kOfGradient) expected_grad[i] = params.expected_grads[index];
  }

  WarpScores scores, grads;
  const int key_head = head / p.heads_per_key_head;
  const int width = max(max(p.head_size, kOfGradient ? p.value_size : 0), 1);
#pragma unroll 1
  for (int column = 0; column < width; column += PanelPair<T>::kColumns) {
    const auto fetch = [&](PanelPair<T>& pair, const HeadTensor& a, const HeadTensor& b, int size) {
      pair.fetch(queries.matrix<T>(a, head, size).from(first_query, column),
                 keys.matrix<T>(b, key_head, size).from(first_key, column));
    };
    __syncthreads();  // everybody has left the last panels, and the last tile's bits
    fetch(shared.in.of_scores, p.query, p.key, p.head_size);
    if (kOfGradient) fetch(shared.in.of_grads, params.grad_out, p.value, p.value_size);
    if (column == 0 && p.dropout.active()) {
      shared.in.keep_bits.template draw<kScoreSumThreads>(
          threadIdx.x, p.dropout, p.dropout.key(), first_score_row(p, batch, head) + first_query,
          first_key);
    }
    await_copies();
    shared.in.of_scores.add_product(scores, warp_row);
    if (kOfGradient) shared.in.of_grads.add_product(grads, warp_row);
  }

  if (!kOfGradient) grads.for_each([](int, int, float& grad) { grad = 1.f; });
  if (p.dropout.active()) {
    grads.for_each([&](int i, int j, float& grad) {
      grad *= shared.in.keep_bits.keeps(warp_row, lane, i, j) ? p.dropout.scale : 0.f;
    });
  }
  masking.template apply<false>(scores, first_query + warp_row, first_key, needs);
  const float unit = p.score_unit;
  sums.for_each([&](int i, int j, float& sum) {
    const float prob = softmax[i].probability(scores.at[i][j], unit);
    if (!kOfGradient || !softmax[i].has_all_weight(prob))
      sum += prob * (grads.at[i][j] - expected_grad[i]);
  });
}

__device__ __forceinline__ void store_sum(const ScoreSumParams& params, int64_t index, float sum) {
  const auto store_as = [&]<class Sum>(Sum value) {
    static_cast<Sum*>(params.sums)[index] = value;
  };
  if (params.dtype == DType::kFloat32) return store_as(sum);
  params.dtype == DType::kBFloat16 ? store_as(__float2bfloat16(sum)) : store_as(__float2half(sum));
}

}  // namespace

template <class T, bool kOfGradient>
__global__ void __launch_bounds__(kScoreSumThreads, kBlocksEach<T>)
    attention_score_sums(const __grid_constant__ ScoreSumParams params) {
  await_earlier_kernels();
  __shared__ Storage<T> shared;
  const AttentionParams& p = params.forward;
  const unsigned key_tiles = ceil_div(p.keys.length, kTile),
                 row_tiles = ceil_div(params.rows(), kTile);
  const int first_key = blockIdx.x % key_tiles * kTile;
  const int first_row = blockIdx.x / key_tiles % row_tiles * kTile;
  const unsigned result = blockIdx.x / key_tiles / row_tiles, part = result % params.parts;
  const unsigned matrix = result / params.parts;

  WarpScores sums;
  const unsigned end = params.terms() * (part + 1) / params.parts;
#pragma unroll 1
  for (unsigned term = params.terms() * part / params.parts; term < end; ++term) {
    // The summed axes are the digits of the term's number.
    unsigned rest = term;
    const auto index = [&](bool is_summed, unsigned size, unsigned own) {
      if (is_summed) own = rest % size, rest /= size;
      return own;
    };
    const int tile =
        index(params.sums_queries, ceil_div(p.queries.length, kTile), first_row / kTile);
    const int head = index(params.sums_heads, p.heads, matrix % params.heads());
    const int batch = params.sums_batch ? rest : matrix / params.heads();
    add_tile<T, kOfGradient>(sums, shared, params, batch, head, tile * kTile, first_key);
  }

  __syncthreads();
  const int warp_row = threadIdx.x / kWarpSize * WarpScores::kRows;
  sums.for_each([&](int i, int j, float& sum) {
    shared.sums[warp_row + fragment_row(lane_index(), i)][fragment_column(lane_index(), j)] = sum;
  });
  __syncthreads();
  const int column = threadIdx.x % kTile, rows = min(params.rows() - first_row, kTile);
  if (first_key + column >= p.keys.length) return;
  for (int row = threadIdx.x / kTile; row < rows; row += kScoreSumThreads / kTile) {
    float sum = shared.sums[row][column];
    if (params.sums_queries) {
      double of_all = 0;
      for (const auto& own : shared.sums) of_all += own[column];
      sum = of_all;
    }
    const int64_t whole_rows = int64_t{result} * params.rows() + first_row + row;
    store_sum(params, whole_rows * p.keys.length + first_key + column, sum * params.factor);
  }
}

void launch_score_sums(const ScoreSumParams& params, cudaStream_t stream) {
  grid_size(params.terms());
  with_type(params.forward.dtype, [&]<class T>(T) {
    with_flag(params.expected_grads != nullptr, [&](auto of_gradient) {
      launch_kernel("attention_score_sums", attention_score_sums<T, of_gradient()>,
                    {grid_size(params.tiles() * params.parts), kScoreSumThreads}, stream, params);
    });
  });
}

}  // namespace tileformer
