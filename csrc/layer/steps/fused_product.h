// A product for the fused 16-bit GEMM, which an epilogue turns into a step.
#pragma once

#include <algorithm>
#include <optional>

#include "layer/steps/linear.h"
#include "tuning/fused_gemm.h"

namespace tileformer::layer {

struct FusedProduct {
  hopper::GemmOperands sizes;
  Buffer a;
  Buffer weight;
  Buffer other_weight;
  Buffer rider_input;
  std::array<Buffer, 2> rider_weights;

  // Absent where the kernel cannot run.
  static std::optional<FusedProduct> of(const Gpu& gpu, const Buffer& a, const Buffer& weight,
                                        int64_t n) {
    constexpr int64_t kLargestExtent = int64_t{1} << 29;
    const int64_t m = a.rows, k = a.columns;
    const bool addressable = m > 0 && k > 0 && n > 0 && (k | n) % 8 == 0 &&
                             std::max({m, n, k, tuning::fused_tiles(m, n)}) <= kLargestExtent;
    if (!gpu.tuning().has_hopper_kernels || a.dtype == DType::kFloat32 || !addressable) return {};
    return FusedProduct{
        {a.dtype, static_cast<int>(m), static_cast<int>(n), static_cast<int>(k)}, a, weight};
  }

  // A forward and its backward get the same answer, since their sizes are the same.
  static std::optional<FusedProduct> with_activation(const Gpu& gpu, const Buffer& a,
                                                     const Buffer& weight, int64_t n) {
    const auto product = of(gpu, a, weight, n);
    return product && tuning::fused_activation_is_faster(product->sizes) ? product : std::nullopt;
  }

  // These take the projection's adapters along, if the kernel can. Otherwise they add no step. A
  // forward is for the outputs from `first_output`, and still needs its `rider_input`.
  bool try_carry_adapters(const Linear& linear, int64_t first_output = 0);
  bool try_carry_adapters(LinearGradient& gradient);

  Buffer partials_for(const Buffer& grad_bias, VectorSums& sums) const {
    return sums.partials_for(grad_bias, ceil_div(sizes.m, hopper::kGemmTileRows));
  }

  template <class Epilogue>
  void add(Planner& planner, const Epilogue& epilogue) const {
    planner.add("fused GEMM", [*this, epilogue](Launcher& at) {
      hopper::GemmOperands operands = sizes;
      operands.a = at.read(a, sizes.dtype);
      operands.weight = at.read(weight, sizes.dtype);
      operands.other_weight = at.read(other_weight, sizes.dtype);
      operands.rider.a = at.read(rider_input, sizes.dtype);
      operands.rider.weight.data = at.read(rider_weights[0], sizes.dtype);
      operands.rider.other_weight.data = at.read(rider_weights[1], sizes.dtype);
      at.launch([](const auto&... arguments) { hopper::launch_gemm(arguments...); }, operands,
                epilogue(at, sizes.dtype));
    });
  }
};

}  // namespace tileformer::layer
