// A gated feed-forward block's middle: in the GEMM before it, where that is faster. A product is
// [tokens, 2 * inner], and of `inner` only the activation and the dropout count.
#pragma once

#include "layer/steps/linear.h"

namespace tileformer::layer {

void apply_gate(Planner& planner, const Pointwise& inner, const Buffer& product,
                const Buffer& hidden);

// `product` is absent unless it is to be kept.
void project_and_gate(Planner& planner, const Linear& first, const Buffer& input,
                      const Pointwise& inner, const Buffer& product, const Buffer& hidden);

// Back through the last projection and the gate. It also fills `hidden`, if that is present.
// `grad_product` may be the product itself.
void differentiate_gate(Planner& planner, LinearGradient& last, const Pointwise& inner,
                        const Buffer& product, const Buffer& hidden, const Buffer& grad_product);

}  // namespace tileformer::layer
