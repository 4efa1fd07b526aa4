// Converts several tensors to one type in one launch: under autocast, a layer's GEMM operands.
// With targets side by side, it also joins several weights into one.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"

namespace tileformer {

struct CastJob {
  AnyVector source;
  void* target = nullptr;
  int64_t count = 0;
};

struct CastParams {
  static constexpr int kMostJobs = 12;
  CastJob jobs[kMostJobs];
  int job_count = 0;
  DType target_dtype = DType::kBFloat16;
};

void launch_cast(const CastParams& params, cudaStream_t stream);

}  // namespace tileformer
