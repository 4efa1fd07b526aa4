#include "ops/attention.h"

#include <algorithm>

#include "ops/planning.h"

namespace tileformer {
namespace {

class Attention {
 public:
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeMasks& masks,
            const MaybeTensor& seed, const AttentionOptions& options)
      : dtype_(query.scalar_type()),
        sizes_{query.size(0), query.size(1), query.size(2), key.size(2)},
        is_tiled_(options.kind != layer::AttentionKind::kMaterialised),
        scores_{.kind = options.kind,
                .batch = sizes_[0],
                .heads = sizes_[1],
                .queries = sizes_[2],
                .keys = sizes_[3],
                .scale = options.scale,
                .causal = options.causal,
                .dropout = op_.dropout(0, options.dropout, seed)} {
    for (const auto& [tensor, name] : {std::pair{key, "key"}, {value, "value"}}) {
      check_device(tensor, name);
      check_dtype(tensor, name, dtype_);
    }
    for (int m = 0; m < kMaskCount; ++m) {
      if (const MaybeTensor& given = masks.at(m)) {
        const Tensor mask = resolved(*given);
        const layer::MaskLayout layout = layout_of_mask(mask, sizes_, options.true_keeps);
        scores_.masks.at(m) = {op_.raw(mask, mask.scalar_type()), layout};
      }
    }
    tensors_ = {input(query), input(key), input(value)};
  }

  std::array<Tensor, 3> forward(const Tensor& query, int64_t value_size, bool save) {
    const Tensor out = allocate_heads(query, value_size);
    tensors_.out = heads(out);
    Tensor softmax, dropped;
    if (is_tiled_) {
      if (save)
        softmax = allocate({sizes_[0], sizes_[1], sizes_[2], layer::softmax_statistics_width()},
                           at::kFloat);
      layer::attend_tiled(op_.planner(), scores_, tensors_, op_.matrix(softmax));
    } else {
      if (save || !scores_.dropout) softmax = allocate_scores(sizes_, dtype_);
      if (scores_.dropout) dropped = allocate_scores(sizes_, dtype_);
      layer::attend_materialised(op_.planner(), scores_, tensors_,
                                 {scores(softmax, dtype_), scores(dropped, dtype_)});
    }
    op_.run();
    return {out, softmax, dropped};
  }

  std::array<Tensor, 4> backward(const Tensor& grad_out, const Tensor& grad_weights,
                                 const std::array<Tensor, 3>& inputs,
                                 const std::array<Tensor, 3>& results) {
    std::array<Tensor, 4> gradients;
    for (size_t i = 0; i < inputs.size(); ++i)
      gradients.at(i) = allocate_heads(inputs.at(i), inputs.at(i).size(3));
    const layer::AttentionTensors grads{heads(gradients[0]), heads(gradients[1]),
                                        heads(gradients[2]), input(grad_out)};
    if (is_tiled_) {
      tensors_.out = input(results[0]);
      layer::differentiate_tiled(op_.planner(), scores_, tensors_, op_.matrix(dense(results[1])),
                                 grads);
    } else {
      gradients[3] = allocate_scores(sizes_, dtype_);
      layer::differentiate_materialised(op_.planner(), scores_, tensors_,
                                        {scores(results[1], dtype_), scores(results[2], dtype_)},
                                        grads, scores(grad_weights, at::kFloat),
                                        scores(gradients[3], dtype_));
    }
    op_.run();
    return gradients;
  }

 private:
  layer::Heads heads(const Tensor& t) {
    return {op_.raw(t, dtype_, kernel_dtype(dtype_)),
            {t.size(0), t.size(1), t.size(2), t.size(3)},
            {t.stride(0), t.stride(1), t.stride(2)}};
  }

  // Tiled attention reads any strides but the last where they lie, and float32 at any address.
  layer::Heads input(const Tensor& t) {
    if (!is_tiled_) return heads(dense(t));
    const bool in_place =
        t.stride(3) == 1 && is_aligned(t, dtype_ == at::kFloat ? 1 : kVectorBytes);
    return heads(in_place ? t : allocate(t.sizes(), t.scalar_type()).copy_(t));
  }

  // Tiled attention keeps the order that the first three axes of `like` have in memory. Heads that
  // were split from a projection then merge again without a copy.
  Tensor allocate_heads(const Tensor& like, int64_t size) const {
    const std::array sizes{like.size(0), like.size(1), like.size(2), size};
    if (!is_tiled_) return allocate(sizes, dtype_);
    std::array<int, 3> order{0, 1, 2};
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return like.stride(a) > like.stride(b); });
    const Tensor stored =
        allocate({sizes.at(order[0]), sizes.at(order[1]), sizes.at(order[2]), size}, dtype_);
    std::array<int64_t, 4> strides{0, 0, 0, 1};
    for (int place = 0; place < 3; ++place) strides.at(order.at(place)) = stored.stride(place);
    return view_of(stored, sizes, strides, 0);
  }

  // With padded rows, by a copy if an operator or a saved-tensor hook has given it other strides.
  layer::Buffer scores(Tensor tensor, ScalarType dtype) {
    if (!tensor.defined()) return {};
    const int64_t pitch = layer::score_pitch(sizes_[3]);
    const std::array<int64_t, 4> strides{sizes_[1] * sizes_[2] * pitch, sizes_[2] * pitch, pitch,
                                         1};
    const bool in_place = tensor.scalar_type() == dtype &&
                          (tensor.numel() == 0 ||
                           (tensor.strides() == at::IntArrayRef(strides) && is_aligned(tensor)));
    if (!in_place) tensor = allocate_scores(sizes_, dtype).copy_(tensor);
    layer::Buffer buffer = op_.raw(tensor, dtype, kernel_dtype(dtype));
    buffer.rows = scores_.rows(), buffer.columns = pitch;
    return buffer;
  }

  Launches op_;
  ScalarType dtype_;
  std::array<int64_t, 4> sizes_;  // of the scores
  bool is_tiled_;
  layer::Scores scores_;
  layer::AttentionTensors tensors_;
};

}  // namespace

std::array<Tensor, 3> attention_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const MaybeMasks& masks, const MaybeTensor& seed,
                                        const AttentionOptions& options, bool save) {
  const OpScope scope(query);
  return Attention(query, key, value, masks, seed, options).forward(query, value.size(3), save);
}

std::array<Tensor, 4> attention_backward(const Tensor& grad_out, const MaybeTensor& grad_weights,
                                         const Tensor& query, const Tensor& key,
                                         const Tensor& value, const MaybeMasks& masks,
                                         const MaybeTensor& seed, const AttentionOptions& options,
                                         const std::array<MaybeTensor, 3>& results) {
  const OpScope scope(query);
  return Attention(query, key, value, masks, seed, options)
      .backward(grad_out, or_absent(grad_weights), {query, key, value},
                {or_absent(results[0]), or_absent(results[1]), or_absent(results[2])});
}

}  // namespace tileformer
