// float32 GEMMs on tensor cores, wherever they can run and are faster than cuBLAS's.
#pragma once

#include "kernels/split_gemm/hopper/split_gemm.h"
#include "ops/gemm.h"

namespace tileformer {

class SplitGemm {
 public:
  // For left @ right. Absent for 16-bit types, where the user has allowed TF32, and where cuBLAS
  // is the only or the faster way.
  static std::optional<SplitGemm> plan(const Matrix& left, const Matrix& right);

  // The same, but also absent where the sums are shared among blocks, which no activation or
  // dropout can follow.
  static std::optional<SplitGemm> plan_fused(const Matrix& left, const Matrix& right) {
    const auto gemm = plan(left, right);
    return gemm && gemm->operands_.shape.shares == 1 ? gemm : std::nullopt;
  }

  // The epilogue is SplitOuter if the left operand is transposed, and only then.
  template <class Epilogue>
  void run(const Epilogue& epilogue) const {
    const c10::DataPtr scratch = allocate_bytes(hopper::split_scratch_bytes(operands_.shape));
    hopper::SplitOperands operands = operands_;
    operands.scratch = scratch.get();
    hopper::launch_split_gemm(operands, epilogue, current_stream());
  }

 private:
  explicit SplitGemm(const hopper::SplitOperands& operands) : operands_(operands) {}

  hopper::SplitOperands operands_;
};

// Does what `gemm` would and returns true, or does nothing.
bool try_split_gemm(const Matrix& a, const Matrix& b, const Matrix& result, const GemmTerms& terms);

inline float* floats(const Tensor& tensor) { return static_cast<float*>(address(tensor)); }

}  // namespace tileformer
