// A block's given tensors as its steps take them, with room for the gradients that are wanted.
#pragma once

#include "layer/saved.h"
#include "layer/steps/linear.h"

namespace tileformer::layer {

struct NormOperands {
  NormWeights weights;
  Buffer grad_weight;
  Buffer grad_bias;
};

// The weights are in the branch's dtype, and [outputs, inputs].
struct BlockOperands {
  NormOperands norm;
  std::vector<Linear> first;  // for each of `outputs_of(block)`; only attention's have a bias
  Pointwise inner;            // a feed-forward branch's bias and activation, and either's dropout
  std::vector<NormOperands> head_norms;
  Linear last;
  Pointwise join;  // the last projection's bias, and all else before the sum
  Buffer grad_first_bias;
  Buffer grad_last_bias;
  Buffer grad_scale;
};

// `wanted` is null in a forward, which writes the casts that are saved. A backward reads them.
// `casts` is yet to be finished.
std::vector<BlockOperands> declare_operands(Planner& planner, const Problem& problem,
                                            const Saved& saved, const Wanted* wanted, Casts& casts);

}  // namespace tileformer::layer
