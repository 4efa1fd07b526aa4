// A projection of a few tokens, which is bound by reading its weights, with what comes before and
// after it:
//
//   y = norm(x) @ weight^T + bias
//
// and then one of: residual + scale * activation(y); a gate; or each head's norm and rotation, and
// its place in a cache.
#pragma once

#include <cuda_runtime_api.h>

#include "common/activation.h"
#include "common/head_steps.h"
#include "kernels/decode/append.h"
#include "kernels/decode/projection_tile.h"

namespace tileformer::decode {

struct WeightPart {
  const void* matrix;  // dense: [outputs, inputs], or transposed
  AnyVector bias;
  int outputs;  // a multiple of 8
  int pitch;    // in elements
};

// Its vectors have the operands' dtype, and may be null. A token's inputs must fit in one panel.
struct InputNorm {
  NormKind kind = NormKind::kNone;
  const void* weight;
  const void* bias;
  float weight_offset;
  float eps;
};

struct ProjectionParams {
  DType dtype;  // of the tokens and the weights
  int tokens;
  int inputs;  // a multiple of 8
  ProjectionTile tile;
  const void* x;  // dense, like all matrices here
  InputNorm norm;
  WeightPart
      parts[kHeadKinds];  // side by side in the output, unless they are a gate and its partner
  bool transposed;
  // An earlier kernel has waited for whatever wrote the weights, so that this one may read them
  // before its own wait.
  bool weights_are_settled;
  bool admits_next;  // as soon as the last weights are on their way

  Activation activation;
  bool gated;
  AnyVector scale;
  AnyVector residual;
  void* y;  // null if the heads go to the cache
  DType y_dtype;
  int y_columns;

  HeadRun heads[kHeadKinds];  // by part; any norm is RMS, and has no bias
  RotationTables tables;      // whose size is a multiple of 16
  CacheWrite cache;
  int new_tokens;  // of each sequence
};

// On the current device, in the code that it runs.
bool projection_has_clusters();

void launch_projection(const ProjectionParams& params, cudaStream_t stream);

}  // namespace tileformer::decode
