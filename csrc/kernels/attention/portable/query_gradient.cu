// The first of the backward's two passes. With P the probabilities and D the dropout factors:
//
//   grad_scores = P * (D * (grad_out @ value^T) - sum(grad_out * out))
//   grad_query  = scale * grad_scores @ key
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/backward.cuh"
#include "kernels/attention/portable/query_block.cuh"

namespace tileformer::portable {

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, Traits::kBlocks)
    attention_query_gradient(const __grid_constant__ BackwardLaunch params) {
  await_earlier_kernels();
  using Scores = typename Traits::Scores;
  using Streamed = typename Traits::StreamedTile;
  const AttentionParams& p = params.forward;
  const QueryBlock<Traits, T> block(p);
  if (block.rows() <= 0) return;
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = block.warp_row();
  const unsigned lane = lane_index();

  const GlobalMatrix<T> gGradOut = block.own(params.grad_out, p.value_size);
  load_tile_async<typename Traits::ResidentTile, kThreads>(shared.resident[1], gGradOut);
  block.fetch_queries();
  ResidentOperand<Traits, T> rQ(shared.resident[0], warp_row);
  ResidentOperand<Traits, T> rGradOut(shared.resident[1], warp_row);

  QueryTerms terms[Scores::kLaneRows];
  const auto prepare = [&] {
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = warp_row + fragment_row(lane, i);
      terms[i] = QueryTerms::of(
          row < block.rows() ? p.statistics[block.first_statistic() + row] : SoftmaxStatistics{},
          dot_over_quad<Streamed::kColumns>(gGradOut, block.own(p.out, p.value_size), row),
          p.dropout.scale);
    }
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = warp_row + fragment_row(lane, i);
      if (lane % kQuadSize == 0 && row < block.rows()) {
        params.query_terms[block.first_statistic() + row] = terms[i];
      }
    }
    rQ.load(), rGradOut.load();
  };

  typename Traits::Result grad_query;
  const float unit = p.score_unit;
  const auto fetch = [&](int key, int stage) {
    block.fetch_keys(key, stage), block.fetch_values(key, stage);
  };
  stream_steps(block.steps(), fetch, prepare, [&](int key, int stage, TileNeeds needs) {
    if (!block.sees(key)) return;
    Scores scores, grad_probs;
    multiply_by_transpose<Streamed>(scores, rQ, shared.streamed[stage][0]);
    block.mask(scores, key, needs);
    multiply_by_transpose<Streamed>(grad_probs, rGradOut, shared.streamed[stage][1]);
    block.drop(grad_probs, stage);
    grad_probs.for_each([&](int i, int, float& grad) {
      grad = grad * terms[i].grad_factor - terms[i].expected_grad;
    });
    if (__builtin_expect(p.softcap != 0.f, false)) {
      const CapSlope slope(p);
      grad_probs.for_each([&](int i, int j, float& grad) { grad *= slope(scores.at[i][j]); });
    }
    scores.for_each([&](int i, int j, float& score) {
      score = probability(score, terms[i].statistics, unit) * grad_probs.at[i][j];
    });
    multiply<Streamed>(grad_query, scores, shared.streamed[stage][0]);
  });

  grad_query.for_each([&](int, int, float& grad) { grad *= p.scale; });
  store_result<Traits>(grad_query, shared.resident[0], block.own(params.grad_query, p.head_size));
}

void launch_query_gradient(const BackwardLaunch& params, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  with_traits<Pass::kQueryGradient>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t blocks = int64_t{p.batch} * p.heads * QueryBlock<Traits, T>::tiles(p);
    launch<Traits>(attention_query_gradient<Traits, T>, "attention_query_gradient", blocks, params,
                   stream);
  });
}

}  // namespace tileformer::portable
