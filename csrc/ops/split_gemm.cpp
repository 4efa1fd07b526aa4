#include "ops/split_gemm.h"

#include <algorithm>

#include "ops/gpu.h"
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

// All but the left operand's address.
std::optional<hopper::SplitOperands> operands_for(int64_t rows, const Matrix& right) {
  if (!addressable(right) || rows <= 0 || rows > kLargestSplitExtent) return {};
  if (!on_hopper() || right.columns % hopper::kSplitWidthMultiple != 0 || tf32_allowed()) {
    return {};
  }
  const auto shape = fastest_split(static_cast<int>(rows), static_cast<int>(right.columns),
                                   static_cast<int>(right.rows), gpu().multiProcessorCount);
  if (!shape) return {};
  return hopper::SplitOperands{*shape, nullptr, static_cast<const float*>(right.data),
                               right.layout.transposed, right.parts};
}

}  // namespace

std::optional<SplitGemm> SplitGemm::plan(const Matrix& left, const Matrix& right) {
  auto operands = addressable(left) ? operands_for(left.rows, right) : std::nullopt;
  if (!operands) return {};
  operands->left = static_cast<const float*>(left.data);
  return SplitGemm(*operands);
}

c10::DataPtr SplitGemm::prepare(hopper::SplitOperands& operands) {
  const hopper::SplitShape& s = operands.shape;
  const size_t parts_bytes = operands.parts == nullptr ? hopper::split_parts_bytes(s) : 0;
  const size_t shares_bytes = s.shares > 1 ? sizeof(float) * s.shares * s.m * s.n : 0;
  if (parts_bytes + shares_bytes == 0) return {};
  c10::DataPtr scratch = allocate_bytes(parts_bytes + shares_bytes);
  operands.share_products =
      reinterpret_cast<float*>(static_cast<char*>(scratch.get()) + parts_bytes);
  if (operands.parts == nullptr) {
    operands.parts = scratch.get();
    hopper::launch_split_right({&operands, 1}, current_stream());
  }
  return scratch;
}

c10::DataPtr split_weights(std::span<Weight> weights, Product product, int64_t tokens) {
  // Beyond it, they would leave L2 before their use.
  constexpr size_t kMostBytes = size_t{24} << 20;
  const bool output = product == Product::kOutput;
  c10::SmallVector<hopper::SplitOperands, hopper::kMostSplitTogether> gemms;
  c10::SmallVector<Weight*, hopper::kMostSplitTogether> owners;
  size_t bytes = 0;
  for (Weight& weight : weights) {
    const auto operands =
        operands_for(tokens, output ? Matrix::for_output(weight) : Matrix::for_gradient(weight));
    if (!operands) continue;
    gemms.push_back(*operands), owners.push_back(&weight);
    bytes += hopper::split_parts_bytes(operands->shape);
  }
  if (bytes == 0 || bytes > kMostBytes) return {};
  c10::DataPtr parts = allocate_bytes(bytes);
  auto* next = static_cast<char*>(parts.get());
  for (size_t i = 0; i < gemms.size(); ++i) {
    (output ? owners[i]->parts_for_output : owners[i]->parts_for_gradient) = gemms[i].parts = next;
    next += hopper::split_parts_bytes(gemms[i].shape);
  }
  hopper::launch_split_right(gemms, current_stream());
  return parts;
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
