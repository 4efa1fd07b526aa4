// A block's given tensors as its steps take them, with room for the gradients that are wanted.
#pragma once

#include "layer/saved.h"
#include "layer/steps/linear.h"

namespace tileformer::layer {

// The weights are in the branch's dtype, and [outputs, inputs].
struct BlockOperands {
  NormOperands norm;
  std::vector<Linear> first;  // for each of `outputs_of(block)`; a plain feed-forward's has no bias
  Pointwise inner;            // that bias and the activation, and any branch's dropout
  std::vector<NormOperands> head_norms;
  Linear last;  // it has a bias only before `output_norm`
  NormOperands output_norm;
  Pointwise join;  // the last projection's bias, and all else before the sum
  Buffer grad_first_bias;
  Buffer grad_last_bias;  // by whether it comes in the join, or before `output_norm`
  Buffer grad_normalised_bias;
  Buffer grad_scale;
};

// Absent if the tensor is.
Buffer given_vector(Planner& planner, const Problem& problem, const std::optional<int>& tensor,
                    int64_t size);

NormWeights norm_weights(Planner& planner, const Problem& problem, const Norm& norm, int64_t size);

// `wanted` is null in a forward, which writes the casts that are saved. A backward reads them.
// `casts` is yet to be finished.
std::vector<BlockOperands> declare_operands(Planner& planner, const Problem& problem,
                                            const Saved& saved, const Wanted* wanted, Casts& casts);

}  // namespace tileformer::layer
