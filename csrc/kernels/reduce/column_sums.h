// The second stage of every bias and norm gradient: adds up the rows of partial sums that the
// first stage's blocks wrote, or a few rows of a gradient itself. One launch finishes all the
// vectors of a layer.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"

namespace tileformer {

struct ColumnSumJob {
  AnyVector partials;  // contiguous [rows, width]; no rows give zeros
  int64_t rows = 0;
  int64_t width = 0;
  void* sums = nullptr;  // [width]
  DType dtype = DType::kFloat32;
};

struct ColumnSumParams {
  static constexpr int kMostJobs = 8;
  ColumnSumJob jobs[kMostJobs];
  int job_count = 0;
};

void launch_column_sums(const ColumnSumParams& params, cudaStream_t stream);

}  // namespace tileformer
