// A product for the fused GEMM, in 16 bits or FP8, which an epilogue turns into a step.
#pragma once

#include <optional>

#include "layer/steps/linear.h"
#include "tuning/fused_gemm.h"

namespace tileformer::layer {

class FusedProduct {
 public:
  // These are absent where the kernel cannot run. In FP8 it always can.
  // input @ weight^T, for `n` of the weight's rows from `first`; and grad_output @ weight.
  static std::optional<FusedProduct> forward(const Gpu& gpu, const Operand& input,
                                             const Weight& weight, int64_t first, int64_t n);
  static std::optional<FusedProduct> forward(const Gpu& gpu, const Operand& input,
                                             const Weight& weight) {
    return forward(gpu, input, weight, 0, weight.matrix.rows);
  }
  static std::optional<FusedProduct> backward(const Gpu& gpu, const Operand& grad_output,
                                              const Weight& weight);

  const hopper::GemmOperands& sizes() const { return sizes_; }

  // Then no other kernel can do the product, and no cost rule need be asked.
  bool is_fp8() const { return weight_.fp8.has_value(); }

  // For a gate. In FP8, both are rows of one weight.
  void pair_with(const Weight& other, int64_t first);

  // These take the projection's adapters along, if the kernel can. Otherwise they add no step. A
  // forward is for the outputs from `first_output`, and still needs `ride_on`.
  bool try_carry_adapters(const Linear& linear, int64_t first_output = 0);
  bool try_carry_adapters(LinearGradient& gradient);
  void ride_on(const Buffer& reduced) { rider_input_ = reduced; }

  Buffer partials_for(const Buffer& grad_bias, VectorSums& sums) const {
    return sums.partials_for(grad_bias, ceil_div(sizes_.m, hopper::kGemmTileRows));
  }

  template <class Epilogue>
  void add(Planner& planner, const Epilogue& epilogue) const {
    planner.add(is_fp8() ? "FP8 GEMM" : "fused GEMM",
                [product = prepared(planner), epilogue](Launcher& at) {
                  at.launch([](const auto&... arguments) { hopper::launch_gemm(arguments...); },
                            product.operands(at), epilogue(at, product.sizes_.dtype));
                });
  }

  // out = the product + bias
  void add_plain(Planner& planner, const Buffer& bias, const Buffer& out) const;

  // sum = residual + join(the product). `kept` is for the product, and may be absent.
  void add_joined(Planner& planner, const Pointwise& join, const Buffer& residual,
                  const Buffer& sum, const Buffer& kept = {}) const;

 private:
  static std::optional<FusedProduct> of(const Gpu& gpu, const Operand& a, const Weight& weight,
                                        int64_t n);

  // With what it lacks in FP8, by steps of their own.
  FusedProduct prepared(Planner& planner) const;
  hopper::GemmOperands operands(Launcher& at) const;

  hopper::GemmOperands sizes_;
  bool is_backward_ = false;
  Operand a_;
  Weight weight_;
  int64_t first_row_ = 0;
  Buffer other_weight_;
  std::optional<int64_t> other_first_row_;
  Buffer rider_input_;
  std::array<Buffer, 2> rider_weights_;
};

}  // namespace tileformer::layer
