// Scores, and the gradient of the probabilities, are float32 whatever the inputs are: softmax
// turns their absolute error into a relative one.
#include "common/row_teams.h"
#include "kernels/softmax/softmax.h"
#include "layer/steps/attention.h"
#include "layer/steps/gemm.h"

namespace tileformer::layer {
namespace {

Matrix by_head(const Heads& heads) {
  const auto& [batch, count, length, size] = heads.sizes;
  return Matrix::batched(heads.buffer, batch * count, length, size, size);
}

Matrix by_head(const Scores& scores, const Buffer& buffer) {
  return Matrix::batched(buffer, scores.batch * scores.heads, scores.queries, scores.keys,
                         buffer.columns);
}

// Room for scores in float32: `narrower` itself, if that is what it is.
Buffer in_float32(Planner& planner, const Buffer& narrower) {
  if (narrower.dtype == DType::kFloat32) return narrower;
  return planner.temporary("scores", narrower.rows, narrower.columns, DType::kFloat32);
}

SoftmaxShape softmax_shape(const Scores& scores, DType dtype) {
  return {scores.rows(), scores.keys, score_pitch(scores.keys), DType::kFloat32, dtype};
}

}  // namespace

int64_t score_pitch(int64_t keys) { return round_up(keys, kPackSize); }

void attend_materialised(Planner& planner, const Scores& scores, const AttentionTensors& t,
                         const Probabilities& results) {
  const DType dtype = t.query.buffer.dtype;
  const Buffer products = in_float32(planner, results.weights());
  gemm(planner, by_head(t.query), by_head(t.key).transposed(), by_head(scores, products));
  planner.add("softmax", [=](Launcher& at) {
    at.launch(launch_softmax_forward,
              SoftmaxForwardParams{.shape = softmax_shape(scores, dtype),
                                   .scores = at.read(products),
                                   .scale = static_cast<float>(scores.scale),
                                   .masking = scores.masking(at),
                                   .heads = scores.heads,
                                   .queries = scores.queries,
                                   .zero_hidden_rows = true,
                                   .dropout = at.dropout(scores.dropout),
                                   .probs = at.write(results.probs, dtype),
                                   .dropped = at.write(results.dropped, dtype)});
  });
  gemm(planner, by_head(scores, results.weights()), by_head(t.value), by_head(t.out));
}

void differentiate_materialised(Planner& planner, const Scores& scores, const AttentionTensors& t,
                                const Probabilities& saved, const AttentionTensors& gradients,
                                const Buffer& grad_weights, const Buffer& grad_scores) {
  const DType dtype = t.query.buffer.dtype;
  gemm(planner, by_head(scores, saved.weights()).transposed(), by_head(gradients.out),
       by_head(gradients.value));
  const Buffer grad_dropped = in_float32(planner, grad_scores);
  gemm(planner, by_head(gradients.out), by_head(t.value).transposed(),
       by_head(scores, grad_dropped), {.addend = grad_weights});
  planner.add("softmax gradient", [=](Launcher& at) {
    at.launch(launch_softmax_backward,
              SoftmaxBackwardParams{.shape = softmax_shape(scores, dtype),
                                    .grad_dropped = at.read(grad_dropped),
                                    .probs = at.read(saved.probs, dtype),
                                    .dropout = at.dropout(scores.dropout),
                                    .grad_logits = at.write(grad_scores, dtype)});
  });
  const Matrix grad = by_head(scores, grad_scores);
  gemm(planner, grad, by_head(t.key), by_head(gradients.query), {.alpha = scores.scale});
  gemm(planner, grad.transposed(), by_head(t.query), by_head(gradients.key),
       {.alpha = scores.scale});
}

}  // namespace tileformer::layer
