// What tiled attention does not leave behind, worked out again from its statistics: the gradients
// of biases and sinks, and the weights. These serve every dtype, and give the same bits on every
// run.
#pragma once

#include "kernels/attention/attention.h"

namespace tileformer {

// Each query's sum(grad_out * out), laid out as the statistics.
void launch_expected_grads(const AttentionParams& params, const HeadTensor& grad_out,
                           float* expected_grads, cudaStream_t stream);

// [heads]
void launch_sink_gradient(const AttentionParams& params, const float* expected_grads,
                          float* grad_sinks, cudaStream_t stream);

constexpr int kScoreSumTile = 64;

// The scores' gradient, or without `grad_out` the weights after dropout, summed over some axes.
struct ScoreSumParams {
  AttentionParams forward;
  HeadTensor grad_out;
  const float* expected_grads = nullptr;
  bool sums_batch = false;
  bool sums_heads = false;
  bool sums_queries = false;
  float factor = 1.F;
  int parts = 1;  // that each sum is cut into, so that there are enough blocks
  DType dtype = DType::kFloat32;
  void* sums = nullptr;  // contiguous [matrices(), parts, rows(), keys]

  TILEFORMER_HOST_DEVICE int heads() const { return sums_heads ? 1 : forward.heads; }
  TILEFORMER_HOST_DEVICE int rows() const { return sums_queries ? 1 : forward.queries.length; }
  int64_t matrices() const { return int64_t{sums_batch ? 1 : forward.batch} * heads(); }

  // A part's blocks.
  int64_t tiles() const {
    return matrices() * ceil_div(rows(), kScoreSumTile) *
           ceil_div(forward.keys.length, kScoreSumTile);
  }

  // The tiles of scores that add up to one of those.
  TILEFORMER_HOST_DEVICE int64_t terms() const {
    return int64_t{sums_batch ? forward.batch : 1} * (sums_heads ? forward.heads : 1) *
           (sums_queries ? ceil_div(forward.queries.length, kScoreSumTile) : 1);
  }
};

void launch_score_sums(const ScoreSumParams& params, cudaStream_t stream);

}  // namespace tileformer
