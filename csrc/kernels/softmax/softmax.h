// Softmax along rows, with what attention puts around it:
//
//   probs = softmax(scale * scores + masks), dropped = dropout(probs)
//
// Matrices are [rows, width] with rows `pitch` elements apart. The scores' type is either the
// probabilities' or float32. An output may be the input itself where their types agree.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/score_mask.h"

namespace tileformer {

struct SoftmaxShape {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t pitch = 0;
  DType score_dtype = DType::kFloat32;
  DType prob_dtype = DType::kFloat32;
};

struct SoftmaxForwardParams {
  SoftmaxShape shape;
  const void* scores = nullptr;
  float scale = 1.F;
  Masking masking;
  int64_t heads = 1;  // rows are [batch, heads, queries], as far as masks are concerned
  int64_t queries = 1;
  bool zero_hidden_rows = false;  // a row of -inf gives zeros, where plain softmax gives NaN
  Dropout dropout;
  void* probs = nullptr;    // may be null
  void* dropped = nullptr;  // may be null
};

struct SoftmaxBackwardParams {
  SoftmaxShape shape;
  const void* grad_dropped = nullptr;  // in the scores' type
  const void* probs = nullptr;
  Dropout dropout;
  // In the probabilities' type: the gradient of scale * scores + masks. It is a mask's gradient as
  // it stands, and the GEMMs that follow apply the scale for free.
  void* grad_logits = nullptr;
};

void launch_softmax_forward(const SoftmaxForwardParams& params, cudaStream_t stream);
void launch_softmax_backward(const SoftmaxBackwardParams& params, cudaStream_t stream);

}  // namespace tileformer
