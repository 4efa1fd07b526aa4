// The feed-forward block of a narrow model, on compute capability 9.0:
//
//   hidden = dropout(activation(x @ W1^T + b1))        branch = hidden @ W2^T
//
// A tile of `hidden` goes from one product to the next in registers, and the backward forms it
// again. The input's gradient sums over hidden units and the weights' over tokens, so each has a
// pass of its own, and neither needs atomics.
#pragma once

#include <cuda_runtime_api.h>

#include "common/activation.h"
#include "common/dropout.h"
#include "common/dtype.h"
#include "kernels/feed_forward/plan.h"

namespace tileformer::feed_forward {

// Matrices are contiguous, 16-byte aligned and of one type. The width is even.
struct Operands {
  Shape shape;
  const void* input = nullptr;        // [tokens, width]
  const void* up_weight = nullptr;    // [hidden, width]
  AnyVector up_bias;                  // [hidden]
  const void* down_weight = nullptr;  // [width, hidden]
  Activation activation = Activation::kRelu;
  Dropout dropout;
  // [gate_words(hidden), tokens], for ReLU alone: a bit for each unit that is neither shut nor
  // dropped. The forward writes them unless this is null, and the backward needs them.
  uint32_t* gates = nullptr;
  const void* grad_branch = nullptr;  // [tokens, width]
  bool allow_tf32 = false;
};

constexpr int gate_words(int hidden) { return round_up(hidden, kTileSize) / kKeepWordBits; }

struct Target {
  void* data = nullptr;  // null if it is not wanted
  DType dtype = DType::kFloat32;
  bool add = false;  // to what is there
};

// A pass writes one result for each of its plan's shares. Rows are tokens, or for the weights'
// gradients hidden units.
struct PassParams {
  Operands operands;
  Plan plan;
  Target rows;                   // [shares, rows, width], in float32 or the operands' type
  float* down_weight = nullptr;  // [shares, hidden, width]; `rows` then has the up weight's
  float* up_bias = nullptr;      // [shares, hidden]
};

void launch_float32_pass(Pass pass, const PassParams& params, cudaStream_t stream);
void launch_half_pass(Pass pass, const PassParams& params, cudaStream_t stream);

// Adds up shares, in a fixed order.
struct ShareSum {
  const float* shares = nullptr;  // [count, rows, columns]
  int count = 0;
  int rows = 0;
  int columns = 0;
  Target target;
  bool transpose = false;  // the target is [columns, rows]
};

struct ShareSumParams {
  static constexpr int kMostJobs = 4;
  ShareSum jobs[kMostJobs];
  int job_count = 0;
};

void launch_share_sums(const ShareSumParams& params, cudaStream_t stream);

}  // namespace tileformer::feed_forward
