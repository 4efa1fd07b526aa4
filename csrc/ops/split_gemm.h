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
    hopper::SplitOperands operands = operands_;
    const c10::DataPtr scratch = prepare(operands);
    hopper::launch_split_gemm(operands, epilogue, current_stream());
  }

 private:
  explicit SplitGemm(const hopper::SplitOperands& operands) : operands_(operands) {}

  // Gives them parts, unless they have some, and room for the shares.
  static c10::DataPtr prepare(hopper::SplitOperands& operands);

  hopper::SplitOperands operands_;
};

enum class Product : uint8_t { kOutput, kGradient };

// Splits small weights in one launch, in place of one for each GEMM on `tokens` rows. The result
// holds their parts.
c10::DataPtr split_weights(std::span<Weight> weights, Product product, int64_t tokens);

// Does what `gemm` would and returns true, or does nothing.
bool try_split_gemm(const Matrix& a, const Matrix& b, const Matrix& result, const GemmTerms& terms);

inline float* floats(const Tensor& tensor) { return pointer_to<float>(tensor); }

}  // namespace tileformer
