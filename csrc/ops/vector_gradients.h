// Collects the partial sums of bias and norm gradients, and finishes them all in one launch.
#pragma once

#include <array>
#include <utility>

#include "common/integer.h"
#include "kernels/reduce/column_sums.h"
#include "ops/tensors.h"

namespace tileformer {

class VectorGradients {
 public:
  // For each gradient, [rows, its width] for a kernel to fill; null for an absent gradient.
  template <class... Tensors>
  std::array<float*, sizeof...(Tensors)> partials_for(int64_t rows, const Tensors&... gradients) {
    constexpr int kAlignment = kVectorBytes / sizeof(float);
    const auto room = [&](const Tensor& gradient) {
      return gradient.defined() ? round_up(rows * gradient.numel(), kAlignment) : 0;
    };
    if (!(gradients.defined() || ...)) return {};
    Tensor& partials = partials_.at(params_.job_count);
    partials = allocate({(room(gradients) + ...)}, at::kFloat);
    auto* next = pointer_to<float>(partials);
    const auto add_job = [&](const Tensor& gradient) -> float* {
      if (!gradient.defined()) return nullptr;
      TORCH_INTERNAL_ASSERT(params_.job_count < ColumnSumParams::kMostJobs);
      const DType dtype = dtype_of(gradient);
      params_.jobs[params_.job_count++] = {next, rows, gradient.numel(), address(gradient, dtype),
                                           dtype};
      return std::exchange(next, next + room(gradient));
    };
    return {add_job(gradients)...};
  }

  void finish() const { launch_column_sums(params_, current_stream()); }

 private:
  ColumnSumParams params_;
  std::array<Tensor, ColumnSumParams::kMostJobs> partials_;
};

}  // namespace tileformer
