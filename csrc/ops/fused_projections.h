// GEMMs together with the elementwise pass that follows them: as one kernel where that is faster,
// and otherwise on cuBLASLt. All tensors are dense.
#pragma once

#include "ops/activation.h"
#include "ops/gemm.h"

namespace tileformer {

// What follows a GEMM: dropout(activation(product + bias)).
struct ActivationStep {
  Tensor bias;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
};

struct Activated {
  Tensor hidden;
  // For the backward: the product, or from the fused 16-bit kernel the slope. Absent for ReLU,
  // whose output shows its gate.
  Tensor trace;
};

enum class Trace : uint8_t { kNone, kAny, kProduct };

Activated activate_projection(const Tensor& input, const Weight& weight, const ActivationStep& step,
                              Trace trace);

// The gradient of that product, from the gradient of hidden @ next_weight^T. Fills `grad_bias` if
// it is present.
Tensor differentiate_activation(const Tensor& grad_output, const Weight& next_weight,
                                const ActivationStep& step, const Activated& saved,
                                const Tensor& grad_bias, VectorGradients& vectors);

// The same from the product alone. It also fills `hidden`, which may be the product itself.
Tensor differentiate_and_reactivate(const Tensor& grad_output, const Weight& next_weight,
                                    const ActivationStep& step, const Tensor& product,
                                    const Tensor& hidden, const Tensor& grad_bias,
                                    VectorGradients& vectors);

// residual + dropout(input @ weight^T + bias)
struct ResidualSum {
  Tensor residual;
  Tensor input;
  Weight weight;
  Tensor bias;
  Dropout dropout;
};

Tensor residual_sum(const ResidualSum& terms);

// The same from one kernel, or absent unless that wins by sparing the others `spared_bytes` for
// each element.
Tensor fused_residual_sum(const ResidualSum& terms, int64_t spared_bytes);

}  // namespace tileformer
