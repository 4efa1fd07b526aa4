// The steps that go over tiled attention's scores once more: see recomputed.h.
#include "kernels/attention/partial_results.h"
#include "kernels/attention/recomputed/recomputed.h"
#include "layer/steps/tiled_inputs.h"
#include "tuning/attention.h"

namespace tileformer::layer {
namespace {

// `locate` fills in the addresses of what is read.
template <class Locate>
void sum_scores(Planner& planner, ScoreSumParams params, const Buffer& result, Locate locate) {
  const int64_t matrices = params.matrices(), rows = params.rows(),
                keys = params.forward.keys.length;
  params.parts =
      tuning::score_sum_parts(params.tiles(), params.terms(), planner.gpu().multiprocessors);
  const Buffer sums = params.parts == 1
                          ? result
                          : planner.temporary("partial score sums", matrices * params.parts * rows,
                                              keys, DType::kFloat32);
  params.dtype = sums.dtype;
  planner.add("score sums", [=](Launcher& at) {
    ScoreSumParams p = params;
    locate(at, p);
    p.sums = at.write(sums, sums.dtype);
    at.launch(launch_score_sums, p);
    if (p.parts == 1) return;
    at.launch(launch_sum_heads,
              HeadSumParams{1,
                            matrices,
                            rows,
                            keys,
                            p.parts,
                            sums.dtype,
                            result.dtype,
                            {p.sums, 0, rows * keys, keys},
                            {at.write(result, result.dtype), 0, rows * keys, keys}});
  });
}

void launch_zeros(void* data, size_t bytes, cudaStream_t stream) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, stream), "cudaMemsetAsync");
}

}  // namespace

DType MaskLayout::gradient_dtype() const {
  return kind == MaskKind::kBFloat16  ? DType::kBFloat16
         : kind == MaskKind::kFloat16 ? DType::kFloat16
                                      : DType::kFloat32;
}

void differentiate_biases(Planner& planner, const Scores& scores, const TiledInputs& inputs,
                          const Staged& out, const Staged& grad_out, const Buffer& statistics,
                          const BiasGradients& gradients) {
  if (!gradients.masks[0] && !gradients.masks[1] && !gradients.sinks) return;
  const int64_t rows = inputs.sizes().query_rows();
  const Buffer expected = planner.temporary("expected gradients", rows, 1, DType::kFloat32);
  const auto forward = [=](Launcher& at) {
    AttentionParams p = inputs.params(at);
    p.out = out.read(at, p.dtype);
    p.statistics = at.read<SoftmaxStatistics>(statistics);
    return p;
  };
  planner.add("expected gradients", [=](Launcher& at) {
    const AttentionParams p = forward(at);
    float* const sums = at.write(expected);
    at.launch(launch_expected_grads, p, grad_out.read(at, p.dtype), sums);
    if (gradients.sinks) at.launch(launch_sink_gradient, p, sums, at.write(gradients.sinks));
  });

  for (int m = 0; m < kMaskCount; ++m) {
    const Buffer& gradient = gradients.masks.at(m);
    if (!gradient) continue;
    const auto& [batch, heads, queries, keys] = scores.masks.at(m).layout.sizes;
    // What is added to all of a softmax's logits does not change it.
    if (keys != scores.keys || rows == 0) {
      require(!scores.sinks || rows == 0,
              "beside sinks, a mask that the keys share has no gradient");
      planner.add("zeros", [=](Launcher& at) {
        at.launch(launch_zeros, at.write(gradient, gradient.dtype), gradient.bytes());
      });
      continue;
    }
    const ScoreSumParams params{.forward = inputs.sizes(),
                                .sums_batch = batch != scores.batch,
                                .sums_heads = heads != scores.heads,
                                .sums_queries = queries != scores.queries};
    sum_scores(planner, params, gradient, [=](Launcher& at, ScoreSumParams& p) {
      p.forward = forward(at);
      p.grad_out = grad_out.read(at, p.forward.dtype);
      p.expected_grads = at.read(expected);
    });
  }
}

void recompute_weights(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                       const Buffer& statistics, bool averages, const Buffer& weights) {
  const TiledInputs inputs(planner, scores, tensors);
  const ScoreSumParams params{.forward = inputs.sizes(),
                              .sums_heads = averages,
                              .factor = averages ? 1.F / static_cast<float>(scores.heads) : 1.F};
  sum_scores(planner, params, weights, [=](Launcher& at, ScoreSumParams& p) {
    p.forward = inputs.params(at);
    p.forward.statistics = at.read<SoftmaxStatistics>(statistics);
  });
}

}  // namespace tileformer::layer
