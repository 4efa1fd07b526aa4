// A projection with its adapters. Those are small GEMMs that add to the output in place, unless
// they ride in a fused GEMM, so no weight is ever merged.
#pragma once

#include <algorithm>

#include "layer/steps/fp8.h"
#include "layer/steps/gemm.h"

namespace tileformer::layer {

// Adapters that see the same input at the same scale, and so share the GEMMs that read it or add to
// its gradient.
struct AdapterBundle {
  struct Member {
    int64_t first_rank;    // among the bundle's
    int64_t first_output;  // among the projection's
    Buffer up;             // [outputs, rank]
    Buffer up_in_float32;  // see LinearGradient
    Buffer grad_down;      // these two may be absent
    Buffer grad_up;
  };

  Buffer downs;  // [ranks, inputs]: one above the other
  Drop dropout;
  double scale = 1;
  std::vector<Member> members;
};

struct Linear {
  struct Part {
    Weight weight;
    Buffer bias;  // may be absent
  };

  std::vector<Part> parts;  // whose outputs lie side by side
  std::vector<AdapterBundle> bundles;
  // [tokens, the ranks of all bundles]: scale * dropout(input) @ downs^T, if it is saved.
  Buffer reduced;
  // These may be absent. A transposed weight has a transposed gradient.
  Buffer grad_weight;
  bool transposes_gradient = false;

  bool has_bias() const {
    return std::ranges::any_of(parts, [](const Part& p) { return static_cast<bool>(p.bias); });
  }

  // Then it has one part.
  bool is_fp8() const { return parts.front().weight.fp8.has_value(); }

  // Of one that has one part.
  const Weight& weight() const { return parts.at(0).weight; }
};

// Adapters need their operands plain. A weight in FP8 quantises those that come only so.
//
// These two fill `linear.reduced`, unless a backward is repeating them. The first returns it, or a
// temporary.
Buffer reduce_input(Planner& planner, const Linear& linear, const Buffer& input,
                    bool is_repeat = false);
void apply_linear(Planner& planner, const Linear& linear, const Operand& input,
                  const Buffer& output, bool is_repeat = false);

// The way back from a projection's output, in two steps that may come in either order.
class LinearGradient {
 public:
  LinearGradient(Planner& planner, const Linear& linear, const Operand& grad_output,
                 Fp8WeightGradients& fp8_gradients);

  const Linear& linear() const { return *linear_; }

  // As the weight's products take it.
  const Operand& grad_output();

  bool reads_input() const;
  void differentiate_weights(const Operand& input);

  void pass_back(const Buffer& grad_input, bool add);

  Buffer reduced_gradient(size_t bundle);

 private:
  void pass_back_through_weights(const Buffer& grad_input, bool add);
  void differentiate_downs(size_t bundle, const Buffer& input);

  Planner* planner_;
  const Linear* linear_;
  Fp8WeightGradients* fp8_gradients_;
  Operand grad_output_;
  Buffer grad_output_in_float32_;
  std::vector<Buffer> reduced_gradients_;  // by bundle, once they are there
};

}  // namespace tileformer::layer
