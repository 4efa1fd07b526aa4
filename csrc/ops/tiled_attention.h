// Tiled attention on views with any strides. Packed QKV is read, and its gradient written, in
// place.
#pragma once

#include "ops/attention_setting.h"

namespace tileformer {

// Fills `tensors.out`. Returns the softmax statistics if `save`.
Tensor tiled_forward(const HeadTensors& tensors, const AttentionSetting& setting, bool save);

// Reads `gradients.out`, and fills the other three.
void tiled_backward(const HeadTensors& tensors, const Tensor& statistics,
                    const AttentionSetting& setting, const HeadTensors& gradients);

}  // namespace tileformer
