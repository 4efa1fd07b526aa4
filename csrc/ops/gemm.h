// GEMMs on tensors: split float32 where that serves, and otherwise on PyTorch's cuBLASLt handle.
#pragma once

#include "kernels/gemm/gemm.h"
#include "ops/tensors.h"

namespace tileformer {

// Through any of PyTorch's switches.
bool tf32_allowed();

// A view of a tensor, which must outlive it.
struct Matrix {
  void* data;
  ScalarType dtype;
  int64_t batch;
  int64_t rows;
  int64_t columns;
  MatrixLayout layout;

  // A contiguous tensor, with its leading axes folded into the rows.
  static Matrix flat(const Tensor& tensor);

  // A tensor that is contiguous but for padding after each row, with its leading axes as the batch.
  static Matrix batched(const Tensor& tensor);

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
