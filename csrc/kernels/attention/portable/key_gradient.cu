// The backward's second kernel. A block owns keys and streams the queries of every head that
// shares them. It works on the transposed scores, so that they are operand A of both results:
//
//   grad_value = (D * P)^T @ grad_out
//   grad_key   = scale * grad_scores^T @ query
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/launch.cuh"
#include "kernels/attention/portable/pipeline.cuh"

namespace tileformer::portable {
namespace {

template <class Traits>
__host__ __device__ int key_gradient_tiles(const AttentionParams& p) {
  return ceil_div(p.keys.length, Traits::kRows) * Traits::kSplits;
}

// Takes scores to dropped probabilities (without dropout's scale), and the gradient of those to the
// gradient of the scores.
template <bool kDropout, class Scores, class KeepBits>
__device__ __forceinline__ void differentiate_softmax(Scores& scores, Scores& grads,
                                                      const AttentionParams& p,
                                                      const QueryTerms* terms,
                                                      const KeepBits& keep_bits, int warp_row) {
  const unsigned lane = lane_index();
  const float unit = HeadMasking::score_unit(p);
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    const QueryTerms query = terms[fragment_column(lane, j)];
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const bool kept = !kDropout || keep_bits.keeps_transposed(warp_row, lane, i, j);
      const float prob = probability(scores.at[i][j], query.statistics, unit);
      const float grad = kept ? grads.at[i][j] : 0.f;
      scores.at[i][j] = kept ? prob : 0.f;
      grads.at[i][j] = prob * (grad * query.grad_factor - query.expected_grad);
    }
  }
}

}  // namespace

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, Traits::kBlocks)
    attention_key_gradient(const __grid_constant__ AttentionBackwardParams params) {
  await_earlier_kernels();
  using Resident = typename Traits::ResidentTile;
  using Streamed = typename Traits::StreamedTile;
  constexpr int kStep = Traits::kStep;
  const AttentionParams& p = params.forward;
  const BlockPlace place(p.heads / p.heads_per_key_head, key_gradient_tiles<Traits>(p));
  const Sequence queries(p.queries, place.batch);
  const Sequence keys(p.keys, place.batch);
  const int first_key = place.tile / Traits::kSplits * Traits::kRows;
  const int first_column = place.tile % Traits::kSplits * Traits::ResultTile::kColumns;
  if (first_key >= keys.length()) return;
  const auto own = [&](const HeadTensor& tensor, int columns, int from_column) {
    return keys.matrix<T>(tensor, place.head, columns).from(first_key, from_column);
  };
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = first_warp_row<Traits>();
  const Span block_keys{first_key, first_key + Traits::kRows};
  const Span warp_keys{first_key + warp_row, first_key + warp_row + Traits::kWarpRows};
  const int split_offset = Streamed::offset({0, first_column}, {0, 0});
  const uint64_t dropout_key = p.dropout.key();

  load_tile_async<Resident, kThreads>(shared.resident[0], own(p.key, p.head_size, 0));
  load_tile_async<Resident, kThreads>(shared.resident[1], own(p.value, p.value_size, 0));
  ResidentOperand<Traits, T> rK(shared.resident[0], warp_row);
  ResidentOperand<Traits, T> rV(shared.resident[1], warp_row);
  typename Traits::Result grad_key, grad_value;

  for (int member = 0; member < p.heads_per_key_head; ++member) {
    const int head = place.head * p.heads_per_key_head + member;
    const HeadMasking masking(p, place.batch, head, queries.length(), keys.length());
    const GlobalMatrix<T> gQ = queries.matrix<T>(p.query, head, p.head_size);
    const GlobalMatrix<T> gGradOut = queries.matrix<T>(params.grad_out, head, p.value_size);
    const int64_t first_row = first_score_row(p, place.batch, head);

    const auto fetch = [&](int query, int stage) {
      load_tile_async<Streamed, kThreads>(shared.streamed[stage][0], gQ.from(query));
      load_tile_async<Streamed, kThreads>(shared.streamed[stage][1], gGradOut.from(query));
      if (threadIdx.x < kStep) {
        copy_async(&shared.query_terms[stage][threadIdx.x],
                   params.query_terms + first_row + query + threadIdx.x,
                   query + threadIdx.x < queries.length());
      }
      if (!p.dropout.active()) return;
      shared.keep_bits[stage].template draw<kThreads>(threadIdx.x, p.dropout, dropout_key,
                                                      first_row + query, first_key);
    };
    const auto accumulate = [&](int query, int stage, TileNeeds needs) {
      if (!masking.reaches({query, query + kStep}, warp_keys)) return;
      const T* sQ = shared.streamed[stage][0];
      const T* sGradOut = shared.streamed[stage][1];
      typename Traits::Scores scores, grads;
      multiply_by_transpose<Streamed>(scores, rK, sQ);
      masking.apply<true>(scores, warp_keys.begin, query, needs);
      multiply_by_transpose<Streamed>(grads, rV, sGradOut);
      const QueryTerms* terms = shared.query_terms[stage];
      if (p.dropout.active()) {
        differentiate_softmax<true>(scores, grads, p, terms, shared.keep_bits[stage], warp_row);
      } else {
        differentiate_softmax<false>(scores, grads, p, terms, shared.keep_bits[stage], warp_row);
      }
      multiply<Streamed>(grad_value, scores, sGradOut + split_offset);
      multiply<Streamed>(grad_key, grads, sQ + split_offset);
    };
    stream_steps<kStep>(
        {masking.first_query(first_key) / kStep * kStep, queries.length()},
        [&](int query) {
          return masking.needs({query, query + kStep}, block_keys);
        },
        fetch, [&] { rK.load(), rV.load(); }, accumulate);
  }

  grad_key.for_each([&](int, int, float& grad) { grad *= p.scale; });
  grad_value.for_each([&](int, int, float& grad) { grad *= p.dropout.scale; });
  store_result<Traits>(grad_key, shared.resident[0],
                       own(params.grad_key, p.head_size, first_column));
  store_result<Traits>(grad_value, shared.resident[1],
                       own(params.grad_value, p.value_size, first_column));
}

void launch_key_gradient(const AttentionBackwardParams& params, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  with_traits<Pass::kKeyGradient>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t key_heads = int64_t{p.batch} * (p.heads / p.heads_per_key_head);
    launch<Traits>(attention_key_gradient<Traits, T>, "attention_key_gradient",
                   key_heads * key_gradient_tiles<Traits>(p), params, stream);
  });
}

}  // namespace tileformer::portable
