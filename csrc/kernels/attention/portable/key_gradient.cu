// A block owns keys and streams the queries of several heads that share them. It works on the
// transposed scores, so that they are operand A of the first two results:
//
//   grad_value = (D * P)^T @ grad_out
//   grad_key   = scale * grad_scores^T @ query
//   grad_query = scale * grad_scores @ key
//
// The third is for a backward in one pass. The warps meet in shared memory for it, a step later.
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/backward.cuh"
#include "kernels/attention/portable/pipeline.cuh"

namespace tileformer::portable {
namespace {

template <class Traits>
__host__ __device__ int key_gradient_tiles(const AttentionParams& p) {
  return ceil_div(p.keys.length, Traits::kRows) * Traits::kSplits;
}

// Takes scores to dropped probabilities (without dropout's scale), and the gradient of those to the
// gradient of the scores.
template <bool kMayDrop, bool kCapped, class Scores, class KeepBits>
__device__ __forceinline__ void differentiate_softmax(Scores& scores, Scores& grads,
                                                      const AttentionParams& p,
                                                      const QueryTerms* terms,
                                                      const KeepBits& keep_bits, int warp_row) {
  const unsigned lane = lane_index();
  const float unit = p.score_unit;
  const CapSlope slope(p);
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    const QueryTerms query = terms[fragment_column(lane, j)];
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const bool kept = !kMayDrop || (kCapped & !p.dropout.active()) |
                                         keep_bits.keeps_transposed(warp_row, lane, i, j);
      const float prob = probability(scores.at[i][j], query.statistics, unit);
      const float grad = kept ? grads.at[i][j] : 0.f;
      const float factor = kCapped ? prob * slope(scores.at[i][j]) : prob;
      scores.at[i][j] = kept ? prob : 0.f;
      grads.at[i][j] = factor * (grad * query.grad_factor - query.expected_grad);
    }
  }
}

// The warps divide the block's columns among them. `rows` of the queries exist.
template <class Traits, class T>
__device__ __forceinline__ void add_to_queries(const BackwardLaunch& launch, const T* grad_scores,
                                               const T* keys, int first_tile, int rows,
                                               int first_column) {
  constexpr int kOfBlock = Traits::ResultTile::kColumns;
  constexpr int kOfWarp = round_up(ceil_div(kOfBlock, kWarps), 16);
  const int column = first_column + warp_index() * kOfWarp;
  if (column >= first_column + kOfBlock) return;
  Accumulator<Traits::kStep, kOfWarp> sums;
  multiply_transposed<typename Traits::ScoreTile, typename Traits::ResidentTile>(sums, grad_scores,
                                                                                 keys, column);
#pragma unroll
  for (int m = 0; m < Traits::kStep / kSumRows; ++m) {
    if (m * kSumRows >= rows) break;
    pair_with_sums(sums, m, launch.lanes_sums(first_tile + m, column),
                   [](float* to, float sum) { atomicAdd(to, sum); });
  }
}

}  // namespace

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, Traits::kBlocks)
    attention_key_gradient(const __grid_constant__ BackwardLaunch params) {
  await_earlier_kernels();
  using Resident = typename Traits::ResidentTile;
  using Streamed = typename Traits::StreamedTile;
  constexpr int kStep = Traits::kStep;
  const AttentionParams& p = params.forward;
  const BlockPlace place(params.shares(), key_gradient_tiles<Traits>(p),
                         p.masking.band.is_bounded());
  const int first_head = place.head * params.heads_per_share;
  const Sequence queries(p.queries, place.batch);
  const Sequence keys(p.keys, place.batch);
  const int first_key = place.tile / Traits::kSplits * Traits::kRows;
  const int first_column = place.tile % Traits::kSplits * Traits::ResultTile::kColumns;
  if (first_key >= keys.length()) return;
  const auto input = [&](const HeadTensor& tensor, int columns) {
    return keys.matrix<T>(tensor, first_head / p.heads_per_key_head, columns).from(first_key);
  };
  const auto result = [&](const HeadTensor& tensor, int columns) {
    return keys.matrix<T>(tensor, place.head, columns).from(first_key, first_column);
  };
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = first_warp_row<Traits>();
  const Span block_keys{first_key, first_key + Traits::kRows};
  const Span warp_keys{first_key + warp_row, first_key + warp_row + Traits::kWarpRows};
  const int split_offset = Streamed::offset({0, first_column}, {0, 0});
  const uint64_t dropout_key = p.dropout.key();

  T* const sK = shared.resident[0];
  T* const sV = shared.resident[Traits::kResidentTiles - 1];
  ResidentOperand<Traits, T> rK(sK, warp_row);
  ResidentOperand<Traits, T, Traits::kKept != Kept::kNothing> rV(sV, warp_row);
  load_tile_async<Resident, kThreads>(sV, input(p.value, p.value_size));
  if constexpr (Traits::kKept == Kept::kValues) await_copies(), rV.load(), __syncthreads();
  load_tile_async<Resident, kThreads>(sK, input(p.key, p.head_size));
  typename Traits::Result grad_key, grad_value;

  for (int head = first_head; head < first_head + params.heads_per_share; ++head) {
    const HeadMasking<T> masking(p, place.batch, head, queries.length(), keys.length());
    const GlobalMatrix<T> gQ = queries.matrix<T>(p.query, head, p.head_size);
    const GlobalMatrix<T> gGradOut = queries.matrix<T>(params.grad_out, head, p.value_size);
    const int64_t first_row = first_score_row(p, place.batch, head);
    const QueryTerms* gTerms = params.query_terms + first_statistic(p, place.batch, head);

    const auto fetch = [&](int query, int stage) {
      load_tile_async<Streamed, kThreads>(shared.streamed[stage][0], gQ.from(query));
      load_tile_async<Streamed, kThreads>(shared.streamed[stage][1], gGradOut.from(query));
      if (threadIdx.x < kStep) {
        copy_async(&shared.query_terms[stage][threadIdx.x], gTerms + query + threadIdx.x,
                   query + threadIdx.x < queries.length());
      }
      if (!p.dropout.active()) return;
      shared.keep_bits[stage].template draw<kThreads>(threadIdx.x, p.dropout, dropout_key,
                                                      first_row + query, first_key);
    };
    int last_query = -1, last_stage = 0;  // of a step that has yet to add to the query gradient
    const int first_tile = first_query_tile<kSumRows>(p, place.batch, head);
    const auto finish_last_step = [&] {
      if (last_query < 0) return;
      add_to_queries<Traits>(params, shared.grad_scores[last_stage], sK,
                             first_tile + last_query / kSumRows, queries.length() - last_query,
                             first_column);
    };
    const auto accumulate = [&](int query, int stage, TileNeeds needs) {
      finish_last_step();
      if (params.query_sums != nullptr) last_query = query, last_stage = stage;
      const auto hand_over = [&](const typename Traits::Scores& grads) {
        if (params.query_sums == nullptr) return;
        store_accumulator<typename Traits::ScoreTile>(shared.grad_scores[stage], warp_row, grads);
      };
      if (!masking.reaches({query, query + kStep}, warp_keys)) return hand_over({});
      const T* sQ = shared.streamed[stage][0];
      const T* sGradOut = shared.streamed[stage][1];
      typename Traits::Scores scores, grads;
      multiply_by_transpose<Streamed>(scores, rK, sQ);
      masking.template apply<true, true>(scores, warp_keys.begin, query, needs);
      multiply_by_transpose<Streamed>(grads, rV, sGradOut);
      const QueryTerms* terms = shared.query_terms[stage];
      if (__builtin_expect(p.softcap != 0.f, false)) {
        differentiate_softmax<true, true>(scores, grads, p, terms, shared.keep_bits[stage],
                                          warp_row);
      } else if (p.dropout.active()) {
        differentiate_softmax<true, false>(scores, grads, p, terms, shared.keep_bits[stage],
                                           warp_row);
      } else {
        differentiate_softmax<false, false>(scores, grads, p, terms, shared.keep_bits[stage],
                                            warp_row);
      }
      hand_over(grads);
      multiply<Streamed>(grad_value, scores, sGradOut + split_offset);
      multiply<Streamed>(grad_key, grads, sQ + split_offset);
    };
    const auto needs_at = [&](int query) {
      return masking.needs({query, query + kStep}, block_keys);
    };
    const Span seen_by = masking.queries_of(block_keys);
    const auto ready = [&] {
      if constexpr (Traits::kKept == Kept::kAll) rK.load(), rV.load();
    };
    stream_steps(
        Steps<kStep, decltype(needs_at)>({seen_by.begin / kStep * kStep, seen_by.end}, needs_at),
        fetch, ready, accumulate);
    finish_last_step();
  }

  grad_key.for_each([&](int, int, float& grad) { grad *= p.scale; });
  grad_value.for_each([&](int, int, float& grad) { grad *= p.dropout.scale; });
  store_result<Traits>(grad_key, sK, result(params.grad_key, p.head_size));
  store_result<Traits>(grad_value, sV, result(params.grad_value, p.value_size));
}

void launch_key_gradient(const BackwardLaunch& params, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  with_traits<Pass::kKeyGradient>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t shares = int64_t{p.batch} * params.shares();
    launch<Traits>(attention_key_gradient<Traits, T>, "attention_key_gradient",
                   shares * key_gradient_tiles<Traits>(p), params, stream);
  });
}

}  // namespace tileformer::portable
