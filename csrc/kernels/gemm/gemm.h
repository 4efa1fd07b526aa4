// Plain and strided-batched GEMMs on cuBLASLt, in row-major terms and with float32 sums:
//
//   d[m, n] = alpha * a[m, k] @ b[k, n] + beta * c[m, n] + bias[n]
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>

#include "common/dtype.h"

namespace tileformer {

struct MatrixLayout {
  int64_t pitch = 0;  // between stored rows
  int64_t batch_stride = 0;
  bool transposed = false;     // stored as its transpose
  int address_alignment = 16;  // of the first element, in bytes: a power of two up to 16

  bool operator==(const MatrixLayout&) const = default;
};

// Everything that the choice of an algorithm depends on. No size may be 0.
struct GemmShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 1;
  MatrixLayout a;
  MatrixLayout b;
  MatrixLayout d;  // c's too; never transposed
  DType input_dtype = DType::kFloat32;
  DType output_dtype = DType::kFloat32;  // of c, d and the bias: the inputs' or float32
  int bias_alignment = 0;                // in bytes, a power of two; 0 without a bias
  bool allow_tf32 = false;

  bool operator==(const GemmShape&) const = default;
};

struct GemmParams {
  cublasLtHandle_t handle = nullptr;
  GemmShape shape;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;  // null for beta = 0, otherwise beta = 1; may be d itself
  void* d = nullptr;
  const void* bias = nullptr;
  float alpha = 1.F;
  void* workspace = nullptr;  // gemm_workspace_bytes(handle, shape), 256-byte aligned
};

size_t gemm_workspace_bytes(cublasLtHandle_t handle, const GemmShape& shape);

void launch_gemm(const GemmParams& params, cudaStream_t stream);

}  // namespace tileformer
