#include "ops/attention.h"

#include <ATen/ops/empty_permuted.h>

#include <algorithm>

#include "ops/materialised_attention.h"
#include "ops/tiled_attention.h"

namespace tileformer {
namespace {

AttentionSetting setting_for(const Tensor& query, const Tensor& key, const MaybeMasks& masks,
                             const Tensor& seed, const AttentionOptions& options) {
  return {options, masks, seed, {query.size(0), query.size(1), query.size(2), key.size(2)}};
}

// With its first three axes in the same order in memory as those of `like`. Heads that were split
// from a projection then merge again without a copy.
Tensor allocate_ordered_like(const Tensor& like, int64_t size) {
  std::array<int64_t, 4> order{0, 1, 2, 3};
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int64_t a, int64_t b) { return like.stride(a) > like.stride(b); });
  return fresh(
      at::empty_permuted({like.size(0), like.size(1), like.size(2), size}, order, like.options()));
}

}  // namespace

std::array<Tensor, 3> attention_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const MaybeMasks& masks, const MaybeTensor& seed,
                                        const AttentionOptions& options, bool save) {
  const OpScope scope(query);
  for (const auto& [tensor, name] : {std::pair{key, "key"}, {value, "value"}}) {
    check_device(tensor, name);
    check_dtype(tensor, name, query.scalar_type());
  }
  const Tensor dense_seed = dense(seed);
  const AttentionSetting setting = setting_for(query, key, masks, dense_seed, options);
  if (options.kind == AttentionKind::kMaterialised) {
    const Tensor out = allocate_rows(query, value.size(3), query.scalar_type());
    const Probabilities saved =
        materialised_forward({dense(query), dense(key), dense(value), out}, setting, save);
    return {out, saved.probs, saved.dropped};
  }
  const Tensor out = allocate_ordered_like(query, value.size(3));
  return {out, tiled_forward({query, key, value, out}, setting, save), {}};
}

std::array<Tensor, 4> attention_backward(const Tensor& grad_out, const MaybeTensor& grad_weights,
                                         const Tensor& query, const Tensor& key,
                                         const Tensor& value, const MaybeMasks& masks,
                                         const MaybeTensor& seed, const AttentionOptions& options,
                                         const std::array<MaybeTensor, 3>& results) {
  const OpScope scope(query);
  const Tensor dense_seed = dense(seed);
  const AttentionSetting setting = setting_for(query, key, masks, dense_seed, options);
  if (options.kind == AttentionKind::kMaterialised) {
    const auto like = [](const Tensor& t) { return allocate(t.sizes(), t.scalar_type()); };
    const HeadTensors gradients{like(query), like(key), like(value), dense(grad_out)};
    const Tensor grad_logits =
        materialised_backward({dense(query), dense(key), dense(value)},
                              {results[1].value_or(Tensor()), results[2].value_or(Tensor())},
                              setting, gradients, grad_weights.value_or(Tensor()));
    return {gradients.query, gradients.key, gradients.value, grad_logits};
  }
  const auto like = [](const Tensor& t) { return allocate_ordered_like(t, t.size(3)); };
  const HeadTensors gradients{like(query), like(key), like(value), grad_out};
  tiled_backward({query, key, value, results[0].value_or(Tensor())}, dense(results[1]), setting,
                 gradients);
  return {gradients.query, gradients.key, gradients.value, {}};
}

}  // namespace tileformer
