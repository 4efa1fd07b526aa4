#include "ops/split_gemm.h"

#include <ATen/cuda/CUDAContextLight.h>

#include "ops/split_choice.h"

namespace tileformer {
namespace {

constexpr int64_t kLargestSplitExtent = int64_t{1} << 28;

bool addressable(const Matrix& matrix) {
  const int64_t width = matrix.layout.transposed ? matrix.rows : matrix.columns;
  return matrix.dtype == at::kFloat && matrix.batch == 1 && matrix.layout.pitch == width &&
         width % hopper::kSplitWidthMultiple == 0 && vector_aligned(matrix.data) &&
         std::min(matrix.rows, matrix.columns) > 0 &&
         std::max(matrix.rows, matrix.columns) <= kLargestSplitExtent;
}

}  // namespace

std::optional<SplitGemm> SplitGemm::plan(const Matrix& left, const Matrix& right) {
  if (!addressable(left) || !addressable(right)) return {};
  const cudaDeviceProp& gpu = *at::cuda::getCurrentDeviceProperties();
  if (gpu.major != 9 || right.columns % hopper::kSplitWidthMultiple != 0 || tf32_allowed()) {
    return {};
  }
  const auto shape = fastest_split(static_cast<int>(left.rows), static_cast<int>(right.columns),
                                   static_cast<int>(left.columns), gpu.multiProcessorCount);
  if (!shape) return {};
  return SplitGemm({*shape, static_cast<const float*>(left.data),
                    static_cast<const float*>(right.data), right.layout.transposed});
}

bool try_split_gemm(const Matrix& a, const Matrix& b, const Matrix& result,
                    const GemmTerms& terms) {
  if (a.dtype != at::kFloat || terms.alpha != 1 || !addressable(result)) return false;
  auto* const out = static_cast<float*>(result.data);
  if (!a.layout.transposed) {
    const auto gemm = SplitGemm::plan(a, b);
    if (gemm) {
      gemm->run(hopper::SplitForward{
          .bias = floats(terms.bias), .residual = floats(terms.addend), .out = out});
    }
    return gemm.has_value();
  }
  if (b.layout.transposed || terms.bias.defined() || terms.addend.defined()) return false;
  // Either operand can be the right one, which costs a pass and scratch; so the narrower is.
  const bool swap = a.rows < b.columns;
  const auto gemm = swap ? SplitGemm::plan(b.transposed(), a.transposed()) : SplitGemm::plan(a, b);
  if (gemm) gemm->run(hopper::SplitOuter{out, swap});
  return gemm.has_value();
}

}  // namespace tileformer
