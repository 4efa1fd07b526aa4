// Plain and strided-batched GEMMs on cuBLASLt, in row-major terms and with float32 sums:
//
//   d[m, n] = alpha * a[m, k] @ b[k, n] + beta * c[m, n] + bias[n]
#pragma once

#include <cublasLt.h>

#include <cstddef>
#include <cstdint>
#include <memory>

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
  bool has_bias = false;
  bool allow_tf32 = false;

  bool operator==(const GemmShape&) const = default;
};

// cuBLASLt's choice for a shape on the current device. Any thread may launch it.
struct GemmAlgorithm;

std::shared_ptr<const GemmAlgorithm> choose_gemm(cublasLtHandle_t handle, const GemmShape& shape);

size_t gemm_workspace_bytes(const GemmAlgorithm& algorithm);

struct GemmParams {
  cublasLtHandle_t handle = nullptr;
  const GemmAlgorithm* algorithm = nullptr;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* c = nullptr;  // null for beta = 0, otherwise beta = 1; may be d itself
  void* d = nullptr;
  const void* bias = nullptr;  // 16-byte aligned
  float alpha = 1.F;
  void* workspace = nullptr;  // 256-byte aligned
};

void launch_gemm(const GemmParams& params, cudaStream_t stream);

}  // namespace tileformer
