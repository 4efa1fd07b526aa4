#include "ops/attention.h"

#include <algorithm>

#include "ops/planning.h"

namespace tileformer {
namespace {

class AttentionCall {
 public:
  AttentionCall(const AttentionInputs& inputs, const AttentionOptions& options)
      : query_(or_absent(inputs[kQuery])),
        key_(or_absent(inputs[kKey])),
        value_(or_absent(inputs[kValue])),
        dtype_(query_.scalar_type()),
        sizes_{query_.size(0), query_.size(1), query_.size(2), key_.size(2)},
        is_tiled_(options.is_tiled()) {
    for (const auto& [tensor, name] : {std::pair{key_, "key"}, {value_, "value"}}) {
      check_device(tensor, name);
      check_dtype(tensor, name, dtype_);
    }
    const Tensor sinks = dense(inputs[kSinks]), starts = dense(inputs[kQueryStarts]);
    TORCH_INTERNAL_ASSERT(is_tiled_ ||
                          (options.softcap == 0 && !sinks.defined() && !starts.defined()));
    check_device(sinks, "sinks");
    check_shape(sinks, "sinks", {sizes_[1]});
    if (starts.defined()) {
      sizes_ = {starts.numel() - 1, sizes_[1], std::min(options.longest_query, sizes_[2]),
                std::min(options.longest_key, sizes_[3])};
    }
    scores_ = {.kind = options.kind,
               .batch = sizes_[0],
               .heads = sizes_[1],
               .queries = sizes_[2],
               .keys = sizes_[3],
               .scale = options.scale,
               .band = {band_reach(options.left), band_reach(options.right), options.aligns_last},
               .dropout = op_.dropout(0, options.dropout, inputs[kAttentionSeed]),
               .softcap = options.softcap,
               .sinks = op_.raw(sinks, at::kFloat),
               .query_starts = op_.raw(starts, at::kInt),
               .key_starts = op_.raw(dense(inputs[kKeyStarts]), at::kInt)};
    for (int m = 0; m < kMaskCount; ++m) {
      if (const MaybeTensor& given = inputs.at(kPaddingMask + m)) {
        const Tensor& mask = masks_.at(m) = resolved(*given);
        const layer::MaskLayout layout = layout_of_mask(mask, sizes_, options.true_keeps);
        scores_.masks.at(m) = {op_.raw(mask, mask.scalar_type()), layout};
      }
    }
    tensors_ = {input(query_), input(key_), input(value_)};
  }

  AttentionResults forward(bool save) {
    const Tensor out = allocate_heads(query_, value_.size(3));
    tensors_.out = heads(out);
    Tensor softmax, dropped;
    if (is_tiled_) {
      if (save) softmax = allocate_rows(query_, layer::softmax_statistics_width(), at::kFloat);
      layer::attend_tiled(op_.planner(), scores_, tensors_, op_.matrix(softmax));
    } else {
      if (save || !scores_.dropout) softmax = allocate_scores(sizes_, dtype_);
      if (scores_.dropout) dropped = allocate_scores(sizes_, dtype_);
      layer::attend_materialised(op_.planner(), scores_, tensors_,
                                 {scores(softmax, dtype_), scores(dropped, dtype_)});
    }
    op_.run();
    return {out, maybe(softmax), maybe(dropped)};
  }

  ForEachGradient<MaybeTensor> backward(const Tensor& grad_out, const Tensor& grad_weights,
                                        const AttentionResults& results,
                                        const ForEachGradient<bool>& wanted) {
    ForEachGradient<MaybeTensor> gradients;
    const auto room = [&](AttentionInput which, const Tensor& like) {
      return heads(gradients.at(which).emplace(allocate_heads(like, like.size(3))));
    };
    const layer::AttentionTensors grads{room(kQuery, query_), room(kKey, key_),
                                        room(kValue, value_), input(grad_out)};
    Tensor grad_scores;
    if (is_tiled_) {
      layer::BiasGradients biases;
      for (int m = 0; m < kMaskCount; ++m) {
        if (!wanted.at(kPaddingMask + m)) continue;
        const Tensor& mask = masks_.at(m);
        biases.masks.at(m) = op_.matrix(
            gradients.at(kPaddingMask + m).emplace(allocate(mask.sizes(), mask.scalar_type())));
      }
      if (wanted[kSinks])
        biases.sinks = op_.matrix(gradients[kSinks].emplace(allocate({sizes_[1]}, at::kFloat)));
      tensors_.out = input(or_absent(results[0]));
      layer::differentiate_tiled(op_.planner(), scores_, tensors_, op_.matrix(dense(results[1])),
                                 grads, biases);
    } else {
      grad_scores = allocate_scores(sizes_, dtype_);
      layer::differentiate_materialised(
          op_.planner(), scores_, tensors_,
          {scores(or_absent(results[1]), dtype_), scores(or_absent(results[2]), dtype_)}, grads,
          scores(grad_weights, at::kFloat), scores(grad_scores, dtype_));
    }
    op_.run();
    for (int m = 0; m < kMaskCount && !is_tiled_; ++m) {
      if (wanted.at(kPaddingMask + m))
        gradients.at(kPaddingMask + m) = mask_gradient(grad_scores, masks_.at(m));
    }
    return gradients;
  }

  Tensor weights(const Tensor& statistics, bool averages, ScalarType dtype) {
    at::DimVector sizes(sizes_.begin(), sizes_.end());
    if (averages) sizes.erase(sizes.begin() + 1);
    Tensor weights = allocate(sizes, dtype);
    layer::recompute_weights(op_.planner(), scores_, tensors_, op_.matrix(dense(statistics)),
                             averages, op_.matrix(weights));
    op_.run();
    return weights;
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
  Tensor query_;
  Tensor key_;
  Tensor value_;
  std::array<Tensor, kMaskCount> masks_;
  ScalarType dtype_;
  std::array<int64_t, 4> sizes_;  // of the scores
  bool is_tiled_;
  layer::Scores scores_;
  layer::AttentionTensors tensors_;
};

}  // namespace

AttentionResults attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                                   bool save) {
  const OpScope scope(or_absent(inputs[kQuery]));
  return AttentionCall(inputs, options).forward(save);
}

ForEachGradient<MaybeTensor> attention_backward(const Tensor& grad_out,
                                                const MaybeTensor& grad_weights,
                                                const AttentionInputs& inputs,
                                                const AttentionResults& results,
                                                const AttentionOptions& options,
                                                const ForEachGradient<bool>& wanted) {
  const OpScope scope(grad_out);
  return AttentionCall(inputs, options)
      .backward(grad_out, or_absent(grad_weights), results, wanted);
}

Tensor attention_weights(const AttentionInputs& inputs, const Tensor& statistics,
                         const AttentionOptions& options, bool averages, ScalarType dtype) {
  const OpScope scope(statistics);
  return AttentionCall(inputs, options).weights(statistics, averages, dtype);
}

}  // namespace tileformer
