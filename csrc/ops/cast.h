// Collects conversions to one dtype, and runs them in one launch.
#pragma once

#include "kernels/cast/cast.h"
#include "ops/tensors.h"

namespace tileformer {

class CastBatch {
 public:
  explicit CastBatch(ScalarType dtype) : dtype_(dtype) {
    params_.target_dtype = kernel_dtype(dtype);
  }

  // The dense `source` in the batch's dtype: itself, or a tensor that `launch` will fill. The
  // source must live until then.
  Tensor add(const Tensor& source) {
    if (!source.defined() || source.scalar_type() == dtype_) return source;
    TORCH_INTERNAL_ASSERT(params_.job_count < CastParams::kMostJobs);
    Tensor target = allocate(source.sizes(), dtype_);
    params_.jobs[params_.job_count++] = {any_vector(source), address(target, dtype_),
                                         source.numel()};
    return target;
  }

  void launch() const { launch_cast(params_, current_stream()); }

 private:
  ScalarType dtype_;
  CastParams params_;
};

}  // namespace tileformer
