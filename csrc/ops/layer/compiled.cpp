#include "ops/layer/compiled.h"

#include "kernels/feed_forward/feed_forward.h"
#include "ops/narrow_feed_forward.h"

namespace tileformer::layer {

std::tuple<Tensor, SavedTensors> compiled_forward(const Tensor& input, MaybeParameters parameters,
                                                  MaybeMasks masks, MaybeTensor seed,
                                                  const Options& options, bool save) {
  return forward(input, {std::move(parameters), std::move(masks), {}, std::move(seed)}, options,
                 save);
}

Gradients compiled_backward(const Tensor& grad_output, MaybeParameters parameters, MaybeMasks masks,
                            MaybeTensor seed, const Options& options,
                            const std::array<MaybeTensor, kSavedCount>& saved,
                            const Wanted& wanted) {
  SavedTensors shared;
  for (size_t i = 0; i < kSavedCount; ++i) shared.at(i) = saved.at(i).value_or(Tensor());
  return backward(grad_output, {std::move(parameters), std::move(masks), {}, std::move(seed)},
                  options, std::move(shared), wanted);
}

int64_t narrow_gate_words(at::Device device, ScalarType dtype, int64_t tokens, int64_t width,
                          int64_t hidden) {
  const c10::cuda::CUDAGuard guard(device);
  if (!is_narrow(dtype, tokens, width, hidden)) return 0;
  return feed_forward::gate_words(static_cast<int>(hidden));
}

}  // namespace tileformer::layer
