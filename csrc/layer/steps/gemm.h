// Matrix products: float32 ones on split operands where that is faster, and the rest on cuBLASLt.
#pragma once

#include <optional>

#include "kernels/split_gemm/hopper/split_gemm.h"
#include "layer/steps/fp8_buffer.h"

namespace tileformer::layer {

// A view of a buffer, for a product.
struct Matrix {
  Buffer buffer;
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  MatrixLayout layout;
  Buffer parts;  // if it is a right operand that has been split already

  static Matrix of(const Buffer& buffer) {
    return batched(buffer, 1, buffer.rows, buffer.columns, buffer.columns);
  }
  static Matrix batched(const Buffer& buffer, int64_t batch, int64_t rows, int64_t columns,
                        int64_t pitch);

  Matrix transposed() const;
};

// A weight whose products are in FP8.
struct Fp8Weight {
  std::vector<Buffer> sources;  // one above the other
  Buffer exponent;              // of one scale for all of them, which a forward saves
  // A pass has its own of these two.
  Fp8Buffer for_output;
  Buffer for_gradient;  // transposed
};

// [outputs, inputs], with any parts that `split_ahead` has made for either kind of product.
struct Weight {
  Buffer matrix;
  Buffer parts_for_output;
  Buffer parts_for_gradient;
  std::optional<Fp8Weight> fp8;  // then `matrix` is absent, and gives only its shape and dtype

  // The right operands of input @ weight^T, and of grad_output @ weight.
  Matrix for_output() const;
  Matrix for_gradient() const;
};

struct GemmTerms {
  double alpha = 1;
  Buffer addend;  // laid out like the result, which it may be
  Buffer bias;    // in the result's dtype
};

// result = alpha * a @ b + addend + bias. The result has the operands' dtype or float32.
void gemm(Planner& planner, const Matrix& a, const Matrix& b, const Matrix& result,
          const GemmTerms& terms = {});

// The three products of output = input @ weight^T + bias.
void project(Planner& planner, const Buffer& input, const Weight& weight, const Buffer& bias,
             const Buffer& output);
void project_gradient(Planner& planner, const Buffer& grad_output, const Weight& weight,
                      const Buffer& grad_input, bool add);
void differentiate_weight(Planner& planner, const Buffer& grad_output, const Buffer& input,
                          const Buffer& grad_weight);

// A product for the split kernel.
class SplitProduct {
 public:
  // Absent for 16-bit types, where the user has allowed TF32, and where cuBLASLt is the only or the
  // faster way.
  static std::optional<SplitProduct> of(const Gpu& gpu, const Matrix& left, const Matrix& right);

  // Absent also where blocks share a sum, which no activation or dropout can follow.
  static std::optional<SplitProduct> unshared(const Gpu& gpu, const Matrix& left,
                                              const Matrix& right) {
    const auto product = of(gpu, left, right);
    return product && product->shape_.shares == 1 ? product : std::nullopt;
  }

  // `epilogue(launcher)` gives a SplitOuter if the left operand is transposed, and only then.
  template <class Epilogue>
  void add(Planner& planner, Epilogue epilogue) const {
    planner.add("split GEMM", [product = prepared(planner), epilogue](Launcher& at) {
      const auto launch = [](const auto&... arguments) { hopper::launch_split_gemm(arguments...); };
      at.launch(launch, product.operands(at), epilogue(at));
    });
  }

 private:
  friend void split_ahead(Planner&, std::span<Weight* const>, bool, int64_t);

  SplitProduct(const hopper::SplitShape& shape, const Buffer& left, const Matrix& right)
      : shape_(shape), left_(left), right_(right) {}

  // With room for its shares, and with parts, by a step of its own if it has none.
  SplitProduct prepared(Planner& planner) const;
  static void split(Planner& planner, std::vector<SplitProduct> products);
  hopper::SplitOperands operands(Launcher& at) const;

  hopper::SplitShape shape_;
  Buffer left_;
  Matrix right_;
  Buffer shares_;
};

// Splits small weights in one launch, in place of one before each of their products with `tokens`
// rows: those for the output, or else for the gradient.
void split_ahead(Planner& planner, std::span<Weight* const> weights, bool for_output,
                 int64_t tokens);

}  // namespace tileformer::layer
