// Converts several tensors to one type in one launch: under autocast, a layer's GEMM operands.
// With targets side by side, it also joins several weights into one, and it can transpose them.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"

namespace tileformer {

struct CastJob {
  AnyVector source;  // zeros, if there is none
  void* target = nullptr;
  int64_t count = 0;
  int64_t source_columns = 0;  // of a matrix that is to be transposed, and otherwise 0
};

struct CastParams {
  static constexpr int kMostJobs = 24;
  CastJob jobs[kMostJobs];
  int job_count = 0;
  DType target_dtype = DType::kBFloat16;
};

void launch_cast(const CastParams& params, cudaStream_t stream);

}  // namespace tileformer
