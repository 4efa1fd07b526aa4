// The backward's first kernel. With P the probabilities and D the dropout factors:
//
//   grad_scores = P * (D * (grad_out @ value^T) - sum(grad_out * out))
//   grad_query  = scale * grad_scores @ key
//
// The second kernel computes the scores again for the keys and values. That costs two more
// products than one kernel would need, but no atomics, no float32 buffer and no pass through
// shared memory, and the result is the same bit for bit on every run.
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/launch.cuh"
#include "kernels/attention/portable/query_block.cuh"

namespace tileformer::portable {

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, Traits::kBlocks)
    attention_query_gradient(const __grid_constant__ AttentionBackwardParams params) {
  await_earlier_kernels();
  using Scores = typename Traits::Scores;
  using Streamed = typename Traits::StreamedTile;
  const AttentionParams& p = params.forward;
  const QueryBlock<Traits, T> block(p);
  if (block.rows() <= 0) return;
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = first_warp_row<Traits>();
  const unsigned lane = lane_index();

  const GlobalMatrix<T> gGradOut = block.own(params.grad_out, p.value_size);
  load_tile_async<typename Traits::ResidentTile, kThreads>(shared.resident[1], gGradOut);
  ResidentOperand<Traits, T> rGradOut(shared.resident[1], warp_row);

  QueryTerms terms[Scores::kLaneRows];
  const auto prepare = [&] {
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = warp_row + fragment_row(lane, i);
      terms[i] = QueryTerms::of(
          row < block.rows() ? p.statistics[block.first_row() + row] : SoftmaxStatistics{},
          dot_over_quad<Streamed::kColumns>(gGradOut, block.own(p.out, p.value_size), row),
          p.dropout.scale);
    }
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int row = warp_row + fragment_row(lane, i);
      if (lane % kQuadSize == 0 && row < block.rows()) {
        params.query_terms[block.first_row() + row] = terms[i];
      }
    }
    rGradOut.load();
  };

  typename Traits::Result grad_query;
  const float unit = HeadMasking::score_unit(p);
  block.stream_keys(prepare, [&](Scores& scores, int stage) {
    Scores grad_probs;
    multiply_by_transpose<Streamed>(grad_probs, rGradOut, shared.streamed[stage][1]);
    if (p.dropout.active()) {
      grad_probs.for_each([&](int i, int j, float& grad) {
        if (!shared.keep_bits[stage].keeps(warp_row, lane, i, j)) grad = 0.f;
      });
    }
    scores.for_each([&](int i, int j, float& score) {
      score = probability(score, terms[i].statistics, unit) *
              (grad_probs.at[i][j] * terms[i].grad_factor - terms[i].expected_grad);
    });
    multiply<Streamed>(grad_query, scores, shared.streamed[stage][0]);
  });

  grad_query.for_each([&](int, int, float& grad) { grad *= p.scale; });
  store_result<Traits>(grad_query, shared.resident[0], block.own(params.grad_query, p.head_size));
}

void launch_query_gradient(const AttentionBackwardParams& params, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  with_traits<Pass::kQueryGradient>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t blocks = int64_t{p.batch} * p.heads * QueryBlock<Traits, T>::tiles(p);
    launch<Traits>(attention_query_gradient<Traits, T>, "attention_query_gradient", blocks, params,
                   stream);
  });
}

}  // namespace tileformer::portable
