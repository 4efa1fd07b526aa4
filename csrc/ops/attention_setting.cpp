#include "ops/attention_setting.h"

namespace tileformer {
namespace {

MaskKind kind_of(const Tensor& mask, bool true_keeps) {
  if (mask.scalar_type() == at::kBool) {
    return true_keeps ? MaskKind::kTrueKeeps : MaskKind::kTrueHides;
  }
  const DType dtype = dtype_of(mask);
  if (dtype == DType::kFloat32) return MaskKind::kFloat32;
  return dtype == DType::kBFloat16 ? MaskKind::kBFloat16 : MaskKind::kFloat16;
}

}  // namespace

ScoreMask describe_mask(const Tensor& mask, const std::array<int64_t, 4>& sizes, bool true_keeps) {
  check_device(mask, "a mask");
  TORCH_INTERNAL_ASSERT(mask.dim() == 4);
  const auto stride = [&](int axis) {
    TORCH_CHECK(mask.size(axis) == 1 || mask.size(axis) == sizes.at(axis),
                "tileformer: a mask of shape ", mask.sizes(),
                " does not broadcast to the scores' shape ", at::IntArrayRef(sizes));
    return mask.size(axis) == 1 ? 0 : mask.stride(axis);
  };
  return {address(mask, mask.scalar_type()),
          kind_of(mask, true_keeps),
          stride(0),
          stride(1),
          stride(2),
          stride(3)};
}

AttentionSetting::AttentionSetting(const AttentionOptions& options, const MaybeMasks& masks,
                                   const Tensor& seed, const std::array<int64_t, 4>& score_sizes,
                                   const Tensor& starts)
    : kind(options.kind),
      scale(options.scale),
      masking{.causal = options.causal},
      dropout(dropout_at(DropoutSite::kAttention, options.dropout, seed)),
      score_sizes(score_sizes),
      starts(pointer_to<int32_t>(starts)) {
  check_device(starts, "the sequences' offsets");
  for (int m = 0; m < kMaskCount; ++m) {
    const MaybeTensor& mask = masks.at(m);
    if (!mask) continue;
    masks_.at(m) = resolved(*mask);
    masking.masks[m] = describe_mask(masks_.at(m), score_sizes, options.true_keeps);
  }
}

}  // namespace tileformer
