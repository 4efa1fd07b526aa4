#include "ops/masks.h"

namespace tileformer {
namespace {

MaskKind kind_of(const Tensor& mask, bool true_keeps) {
  if (mask.scalar_type() == at::kBool)
    return true_keeps ? MaskKind::kTrueKeeps : MaskKind::kTrueHides;
  const DType dtype = dtype_of(mask);
  if (dtype == DType::kFloat32) return MaskKind::kFloat32;
  return dtype == DType::kBFloat16 ? MaskKind::kBFloat16 : MaskKind::kFloat16;
}

}  // namespace

layer::MaskLayout layout_of_mask(const Tensor& mask, const std::array<int64_t, 4>& sizes,
                                 bool true_keeps) {
  check_device(mask, "a mask");
  TORCH_INTERNAL_ASSERT(mask.dim() == 4);
  layer::MaskLayout layout{kind_of(mask, true_keeps)};
  for (int axis = 0; axis < 4; ++axis) {
    TORCH_CHECK(mask.size(axis) == 1 || mask.size(axis) == sizes.at(axis),
                "tileformer: a mask of shape ", mask.sizes(),
                " does not broadcast to the scores' shape ", at::IntArrayRef(sizes));
    layout.sizes.at(axis) = mask.size(axis);
    layout.strides.at(axis) = mask.size(axis) == 1 ? 0 : mask.stride(axis);
  }
  return layout;
}

MaybeMasks masks_to_save(MaybeMasks masks) {
  for (MaybeTensor& mask : masks) {
    if (!mask || mask->scalar_type() != at::kBool) continue;
    Tensor own = *mask;
    for (int64_t axis = 0; axis < own.dim(); ++axis) {
      if (own.stride(axis) == 0 && own.size(axis) > 1) own = own.narrow(axis, 0, 1);
    }
    mask = own.clone();
  }
  return masks;
}

Tensor mask_gradient(const Tensor& grad_scores, const Tensor& mask) {
  at::DimVector shared;
  for (int64_t axis = 0; axis < mask.dim(); ++axis) {
    if (mask.size(axis) != grad_scores.size(axis)) shared.push_back(axis);
  }
  if (shared.empty()) return grad_scores.to(mask.scalar_type());
  return grad_scores.sum(shared, true, at::kFloat).to(mask.scalar_type());
}

Tensor allocate_scores(const std::array<int64_t, 4>& sizes, ScalarType dtype) {
  const int64_t pitch = layer::score_pitch(sizes[3]);
  const Tensor padded = allocate({sizes[0], sizes[1], sizes[2], pitch}, dtype);
  return view_of(padded, sizes, padded.strides(), 0);
}

}  // namespace tileformer
