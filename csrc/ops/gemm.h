// GEMMs on tensors: split float32 where that serves, and otherwise on PyTorch's cuBLASLt handle.
#pragma once

#include "kernels/gemm/gemm.h"
#include "ops/tensors.h"

namespace tileformer {

// Through any of PyTorch's switches.
bool tf32_allowed();

// A dense [outputs, inputs] matrix, and for either kind of product any parts that `split_weights`
// has made of it.
struct Weight : Tensor {
  Weight(Tensor matrix = {}) : Tensor(std::move(matrix)) {}

  void* parts_for_output = nullptr;
  void* parts_for_gradient = nullptr;
};

// A view of a tensor, which must outlive it.
struct Matrix {
  void* data;
  ScalarType dtype;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  MatrixLayout layout;
  void* parts = nullptr;  // if it is a right operand that has been split already

  // A contiguous tensor, with its leading axes folded into the rows.
  static Matrix flat(const Tensor& tensor);

  // A tensor that is contiguous but for padding after each row, with its leading axes as the batch.
  static Matrix batched(const Tensor& tensor);

  // The right operands of input @ weight^T, and of grad_output @ weight.
  static Matrix for_output(const Weight& weight);
  static Matrix for_gradient(const Weight& weight);

  Matrix transposed() const;
};

struct GemmTerms {
  double alpha = 1;
  Tensor addend;  // laid out and aligned like the result, which it may be
  Tensor bias;    // dense, in the result's dtype
};

// result = alpha * a @ b + addend + bias. The result has the operands' dtype or float32.
void gemm(const Matrix& a, const Matrix& b, const Matrix& result, const GemmTerms& terms = {});

// The op: alpha * a @ b on [..., rows, columns] tensors, each optionally transposed.
Tensor batched_product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                       double alpha);

}  // namespace tileformer
