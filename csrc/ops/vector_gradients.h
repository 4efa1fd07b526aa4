// Collects the partial sums of bias and norm gradients, and finishes them all in one launch.
#pragma once

#include <array>

#include "kernels/reduce/column_sums.h"
#include "ops/tensors.h"

namespace tileformer {

class VectorGradients {
 public:
  // [rows, gradient.numel()] for a kernel to fill; null if there is no `gradient` to compute.
  float* partials_for(const Tensor& gradient, int64_t rows) {
    if (!gradient.defined()) return nullptr;
    Tensor& partials = partials_.at(params_.job_count);
    partials = allocate({rows, gradient.numel()}, at::kFloat);
    auto* sums = static_cast<float*>(address(partials));
    params_.jobs[params_.job_count++] = {sums, rows, gradient.numel(), address(gradient),
                                         dtype_of(gradient)};
    return sums;
  }

  void finish() const { launch_column_sums(params_, current_stream()); }

 private:
  ColumnSumParams params_;
  std::array<Tensor, ColumnSumParams::kMostJobs> partials_;
};

}  // namespace tileformer
