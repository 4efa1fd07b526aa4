// One launch of the projection of a few tokens: see kernels/decode/projection.h.
#pragma once

#include "kernels/decode/projection.h"
#include "layer/steps/heads.h"

namespace tileformer::layer {

struct FewTokensStep {
  struct Part {
    Buffer weight;  // from its first element on
    Buffer bias;    // may be absent
    int64_t outputs;
    int64_t pitch;
  };

  Buffer input;  // in the weights' dtype, unless it has a norm
  std::optional<NormWeights> norm;
  std::vector<Part> parts;
  bool transposed = false;
  bool admits_next = true;

  Activation activation = Activation::kIdentity;
  bool gated = false;
  Buffer scale;
  Buffer residual;
  std::optional<HeadSteps> heads;

  // One of these two takes the result.
  Buffer output;
  std::function<decode::CacheWrite(Launcher&)> cache;
  int64_t new_tokens = 1;
};

// A norm that the kernel cannot take gets a step of its own.
void project_few_tokens(Planner& planner, FewTokensStep step);

}  // namespace tileformer::layer
