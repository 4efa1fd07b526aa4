// A gated feed-forward block's middle: in the GEMM before it, where that is faster. A product is
// [tokens, 2 * inner], and of `inner` only the activation and the dropout count.
#pragma once

#include "layer/steps/linear.h"

namespace tileformer::layer {

void apply_gate(Planner& planner, const Pointwise& inner, const Buffer& product,
                const Buffer& hidden);

// `product` is absent unless it is to be kept. It and `hidden` are both plain, or both in FP8: see
// gates_in_fp8.
void project_and_gate(Planner& planner, const Linear& first, const Operand& input,
                      const Pointwise& inner, const Operand& product, const Operand& hidden);

// Back through the last projection and the gate. From a plain product, it also fills `hidden`, if
// that is present. `grad_product` is in the product's form, and may be the product itself.
void differentiate_gate(Planner& planner, LinearGradient& last, const Pointwise& inner,
                        const Operand& product, const Buffer& hidden, const Operand& grad_product);

}  // namespace tileformer::layer
