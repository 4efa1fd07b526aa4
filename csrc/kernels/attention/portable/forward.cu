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
  const QueryBlock<Traits, T> block(p);
  if (block.rows() <= 0) return;
  auto& shared = shared_storage<Traits, T>();
  const int warp_row = first_warp_row<Traits>();
  const unsigned lane = lane_index();

  typename Traits::Result out;
  OnlineSoftmax<Scores::kLaneRows> softmax(HeadMasking::score_unit(p));
  const auto accumulate = [&](Scores& scores, int stage) {
    softmax.template absorb<Traits::kStep>(scores, out);
    if (p.dropout.active()) {
      scores.for_each([&](int i, int j, float& prob) {
        if (!shared.keep_bits[stage].keeps(warp_row, lane, i, j)) prob = 0.f;
      });
    }
    multiply<typename Traits::StreamedTile>(out, scores, shared.streamed[stage][1]);
  };
  block.stream_keys([] {}, accumulate);

#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const SoftmaxStatistics statistics = softmax.finish(i, out, p.dropout.scale);
    const int row = warp_row + fragment_row(lane, i);
    if (p.statistics != nullptr && lane % kQuadSize == 0 && row < block.rows()) {
      p.statistics[block.first_row() + row] = statistics;
    }
  }
  store_result<Traits>(out, shared.resident[0], block.own(p.out, p.value_size));
}

void launch_forward(const AttentionParams& p, cudaStream_t stream) {
  with_traits<Pass::kForward>(p, [&]<class Traits, class T>(Traits, T) {
    const int64_t blocks = int64_t{p.batch} * p.heads * QueryBlock<Traits, T>::tiles(p);
    launch<Traits>(attention_forward<Traits, T>, "attention_forward", blocks, p, stream);
  });
}

}  // namespace tileformer::portable
