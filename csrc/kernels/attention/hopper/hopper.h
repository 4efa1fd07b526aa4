// Tiled attention on wgmma and TMA, for compute capability 9.0. No length may be 0.
#pragma once

#include "kernels/attention/attention.h"

namespace tileformer::hopper {

constexpr size_t kCounterBytes = 128;  // the forward's scratch, and the start of the backward's

// Some head sizes have a second kernel, for long sequences.
void launch_forward(const AttentionParams& params, bool is_long, void* scratch,
                    cudaStream_t stream);

// What decides how the backward divides its work.
struct BackwardSchedule {
  int multiprocessors = 0;
  size_t cached_bytes = 0;  // of partial sums, that would stay in L2
  // The same result bit for bit on every run, at some cost for long sequences. Otherwise the query
  // gradient of those is summed in any order.
  bool repeatable = false;
  bool is_long = false;  // as for the forward
};

int forward_query_tile(const AttentionParams& params, bool is_long);
int backward_key_tile(const AttentionParams& params);
size_t backward_scratch_bytes(const AttentionBackwardParams& params,
                              const BackwardSchedule& schedule);
void launch_backward(const AttentionBackwardParams& params, const BackwardSchedule& schedule,
                     void* scratch, cudaStream_t stream);

}  // namespace tileformer::hopper
