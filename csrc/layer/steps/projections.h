// A projection together with the pointwise pass that follows it: as one kernel where that is
// faster.
#pragma once

#include "layer/steps/linear.h"

namespace tileformer::layer {

// What an activation leaves for the backward.
struct Activated {
  Operand hidden;  // in FP8 by groups if the weights are, unless it has a pass of its own
  // Absent for ReLU, whose output shows its gate. The fused GEMM writes the activation's
  // slope here, unless the product is asked for; the others write the product.
  Buffer product_or_slope;
};

// hidden = pointwise(input @ weight^T)
void activate(Planner& planner, const Operand& input, const Weight& weight,
              const Pointwise& pointwise, const Activated& results, bool keeps_product);

// The way back through hidden @ next_weight^T and the activation, to the product.
struct ActivationGradient {
  Operand grad_output;
  Weight next_weight;
  Pointwise pointwise;
  Operand grad_product;  // in the form of the hidden activations
  Buffer grad_bias;      // may be absent
};

void differentiate_activation(Planner& planner, const ActivationGradient& step,
                              const Activated& saved, VectorSums& sums);

// Its second half, for a `grad_product` that holds the hidden activations' gradient. What is saved
// is no slope.
void differentiate_activation_alone(Planner& planner, const ActivationGradient& step,
                                    const Activated& saved, VectorSums& sums);

// Both halves from the product alone. It also fills `hidden`, which may be the product itself.
void differentiate_and_activate(Planner& planner, const ActivationGradient& step,
                                const Buffer& product, const Buffer& hidden, VectorSums& sums);

// sum = residual + join(linear(input)), if one kernel for it wins by sparing the others
// `spared_bytes` for each element. Otherwise it adds no step, and returns false.
// `kept` is for the product, which a scale's gradient needs, and may be absent.
bool try_project_and_join(Planner& planner, const Operand& input, const Linear& linear,
                          const Pointwise& join, const Buffer& residual, const Buffer& sum,
                          const Buffer& kept, int64_t spared_bytes);

}  // namespace tileformer::layer
