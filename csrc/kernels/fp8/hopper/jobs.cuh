// Several jobs in one launch, with their blocks numbered one job after the other.
#pragma once

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/fp8/hopper/quantise.h"

namespace tileformer::hopper {

template <class Job>
struct NumberedJobs {
  Fp8Jobs<Job> jobs;
  unsigned ends[kMostFp8Jobs] = {};
  unsigned blocks = 0;

  template <class BlocksOf>
  NumberedJobs(const Fp8Jobs<Job>& given, BlocksOf blocks_of) : jobs(given) {
    for (int i = 0; i < jobs.count; ++i)
      ends[i] = blocks = grid_size(int64_t{blocks} + blocks_of(jobs.all[i]));
  }

  // Calls `body(job, block within it)`. The last blocks go first: see last_step.
  template <class Body>
  __device__ __forceinline__ void with_own(Body body) const {
    const unsigned block = blocks - 1 - blockIdx.x;
    int index = 0;
    while (block >= ends[index]) ++index;
    body(jobs.all[index], block - (index == 0 ? 0 : ends[index - 1]));
  }
};

// Calls `body(elements)` with a pointer of their type.
template <class Body>
__device__ __forceinline__ void with_elements(const AnyVector& vector, Body body) {
  switch (vector.dtype) {
    case DType::kFloat32: return body(static_cast<const float*>(vector.data));
    case DType::kBFloat16: return body(static_cast<const __nv_bfloat16*>(vector.data));
    case DType::kFloat16: return body(static_cast<const __half*>(vector.data));
  }
}

}  // namespace tileformer::hopper
