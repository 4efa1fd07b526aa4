// Scores, and the gradient of the probabilities, are float32 whatever the inputs are: softmax
// turns their absolute error into a relative one.
#include "ops/materialised_attention.h"

#include <ATen/ops/empty_strided.h>

#include "common/row_teams.h"
#include "kernels/softmax/softmax.h"
#include "ops/gemm.h"

namespace tileformer {
namespace {

// Rows are padded to whole packs, so that GEMMs and softmax use 16-byte accesses at any length.
class ScoreLayout {
 public:
  explicit ScoreLayout(const HeadTensors& t)
      : sizes_{t.query.size(0), t.query.size(1), t.query.size(2), t.key.size(2)},
        pitch_(round_up(sizes_[3], kPackSize)),
        strides_{sizes_[1] * sizes_[2] * pitch_, sizes_[2] * pitch_, pitch_, 1},
        prob_dtype_(t.query.scalar_type()) {}

  Tensor allocate(ScalarType dtype) const {
    return fresh(at::empty_strided(sizes_, strides_, at::TensorOptions(at::kCUDA).dtype(dtype)));
  }

  // Room for the probabilities' dtype: `scores` themselves, if that is float32.
  Tensor reuse_or_allocate(const Tensor& scores) const {
    return prob_dtype_ == at::kFloat ? scores : allocate(prob_dtype_);
  }

  // A saved-tensor hook may have given a tensor back with other strides.
  Tensor restore(const Tensor& saved) const {
    if (!saved.defined() || saved.strides() == at::IntArrayRef(strides_)) return saved;
    return allocate(saved.scalar_type()).copy_(saved);
  }

  SoftmaxShape softmax_shape() const {
    return {sizes_[0] * sizes_[1] * sizes_[2], sizes_[3], pitch_, DType::kFloat32,
            kernel_dtype(prob_dtype_)};
  }

 private:
  std::array<int64_t, 4> sizes_;
  int64_t pitch_;
  std::array<int64_t, 4> strides_;
  ScalarType prob_dtype_;
};

Matrix as_is(const Tensor& tensor) { return Matrix::batched(tensor); }
Matrix transpose_of(const Tensor& tensor) { return Matrix::batched(tensor).transposed(); }

// a @ b^T + addend, in float32.
Tensor score_product(const ScoreLayout& layout, const Tensor& a, const Tensor& b,
                     const Tensor& addend = {}) {
  Tensor product = layout.allocate(at::kFloat);
  if (a.size(3) == 0) return addend.defined() ? product.copy_(addend) : product.zero_();
  gemm(as_is(a), transpose_of(b), as_is(product),
       {.addend = addend.defined() ? product.copy_(addend) : Tensor()});
  return product;
}

}  // namespace

Probabilities materialised_forward(const HeadTensors& t, const AttentionSetting& setting,
                                   bool save) {
  const ScoreLayout layout(t);
  const Tensor scores = score_product(layout, t.query, t.key);
  Probabilities result;
  (setting.dropout.active() ? result.dropped : result.probs) = layout.reuse_or_allocate(scores);
  if (save && !result.probs.defined()) result.probs = layout.allocate(t.query.scalar_type());
  const SoftmaxShape shape = layout.softmax_shape();
  launch_softmax_forward({.shape = shape,
                          .scores = address(scores, shape.score_dtype),
                          .scale = static_cast<float>(setting.scale),
                          .masking = setting.masking,
                          .heads = t.query.size(1),
                          .queries = t.query.size(2),
                          .zero_hidden_rows = true,
                          .dropout = setting.dropout,
                          .probs = address(result.probs, shape.prob_dtype),
                          .dropped = address(result.dropped, shape.prob_dtype)},
                         current_stream());
  gemm(as_is(result.weights()), as_is(t.value), as_is(t.out));
  return result;
}

Tensor materialised_backward(const HeadTensors& t, const Probabilities& probabilities,
                             const AttentionSetting& setting, const HeadTensors& gradients,
                             const Tensor& grad_weights) {
  const ScoreLayout layout(t);
  const Probabilities saved{layout.restore(probabilities.probs),
                            layout.restore(probabilities.dropped)};
  gemm(transpose_of(saved.weights()), as_is(gradients.out), as_is(gradients.value));
  const Tensor grad_dropped = score_product(layout, gradients.out, t.value, grad_weights);
  Tensor grad_logits = layout.reuse_or_allocate(grad_dropped);
  const SoftmaxShape shape = layout.softmax_shape();
  launch_softmax_backward({.shape = shape,
                           .grad_dropped = address(grad_dropped, shape.score_dtype),
                           .probs = address(saved.probs, shape.prob_dtype),
                           .dropout = setting.dropout,
                           .grad_logits = address(grad_logits, shape.prob_dtype)},
                          current_stream());
  gemm(as_is(grad_logits), as_is(t.key), as_is(gradients.query), {.alpha = setting.scale});
  gemm(transpose_of(grad_logits), as_is(t.query), as_is(gradients.key), {.alpha = setting.scale});
  return grad_logits;
}

}  // namespace tileformer
