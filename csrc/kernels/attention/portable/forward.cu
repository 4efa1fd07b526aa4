// out = softmax(scores) @ value, with the softmax taken online as the keys stream past.
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/launch.cuh"
#include "kernels/attention/portable/query_block.cuh"

namespace tileformer::portable {

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, Traits::kBlocks)
    attention_forward(const __grid_constant__ AttentionParams p) {
  await_earlier_kernels();
  using Scores = typename Traits::Scores;
  using Streamed = typename Traits::StreamedTile;
  const QueryBlock<Traits, T> block(p);
  if (block.rows() <= 0) return;
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = block.warp_row();
  const unsigned lane = lane_index();

  auto next = block.steps();
  block.fetch_queries();
  if (next.has_more()) block.fetch_keys(next.position(), 0);
  typename Traits::Result out;
  OnlineSoftmax<Scores::kLaneRows> softmax(p.score_unit, block.sink());
  ResidentOperand<Traits, T> rQ(shared.resident[0], warp_row);
  await_copies();
  rQ.load();

  // Each wait also means that everybody has left the tile that the next fetch overwrites.
  while (next.has_more()) {
    const int key = next.position();
    const TileNeeds needs = next.needs;
    const bool sees = block.sees(key);
    block.fetch_values(key, 0);
    Scores scores(Unwritten{});
    if (sees) multiply_by_transpose<Streamed>(scores = {}, rQ, shared.streamed[0][0]);
    next.advance();
    await_copies();
    if (next.has_more()) block.fetch_keys(next.position(), 0);
    if (sees) {
      block.mask(scores, key, needs);
      softmax.template follow<Traits::kStep>(scores,
                                             [&](const auto& factors) { factors.multiply(out); });
      softmax.template exponentiate<Traits::kStep>(scores);
      softmax.settle();
      block.drop(scores, 0);
      multiply<Streamed>(out, scores, shared.streamed[0][1]);
    }
    await_copies();
  }

  const auto keep = [&](int i, SoftmaxStatistics statistics) {
    const int row = warp_row + fragment_row(lane, i);
    if (p.statistics != nullptr && lane % kQuadSize == 0 && row < block.rows()) {
      p.statistics[block.first_statistic() + row] = statistics;
    }
  };
  softmax.finish(p.dropout.scale, keep).multiply(out);
  store_result<Traits>(out, shared.resident[0], block.own(p.out, p.value_size));
}

void launch_forward(const AttentionParams& p, cudaStream_t stream) {
  with_traits<Pass::kForward>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t blocks =
        int64_t{p.batch} * p.heads * p.key_splits * QueryBlock<Traits, T>::tiles(p);
    launch<Traits>(attention_forward<Traits, T>, "attention_forward", blocks, p, stream);
  });
}

}  // namespace tileformer::portable
