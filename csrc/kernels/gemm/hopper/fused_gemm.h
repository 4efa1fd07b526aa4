// GEMMs for compute capability 9.0 with the elementwise pass that follows them fused in. Matrices
// are contiguous and 16-byte aligned; n and k are positive multiples of 8.
#pragma once

#include <cuda_runtime_api.h>

#include "common/activation.h"
#include "common/branch_scales.h"
#include "common/dropout.h"
#include "common/dtype.h"
#include "common/fp8.h"
#include "common/head_steps.h"

namespace tileformer::hopper {

constexpr int kGemmTileRows = 128;
constexpr int kGemmTileColumns = 256;
constexpr int kGemmDepth = 64;  // of k, in a stage

// Adapters, which make the sum longer: a @ weight^T is added to the product, or in a backward
// a @ weight. A weight that is less deep meets a's columns from `first`. All are multiples of 8.
struct Rider {
  struct Weight {
    const void* data = nullptr;
    int first = 0;
    int depth = 0;
  };

  int k = 0;                // 0 for none
  const void* a = nullptr;  // [m, k]
  Weight weight;
  Weight other_weight;
};

// With these, a and the weights are FP8's values, a weight is [n, k] in a backward too, and n and k
// are multiples of 16. The rider stays in 16 bits, and the product is rounded to them.
struct Fp8Scales {
  const uint8_t* of_a = nullptr;  // these two are as in Fp8Matrix
  int64_t group_pitch = 0;
  const uint8_t* of_weight = nullptr;  // an exponent for each row
  const uint8_t* of_other_weight = nullptr;
  const uint32_t* of_whole_weight = nullptr;  // or else one for all
};

struct GemmOperands {
  DType dtype = DType::kBFloat16;
  int m = 0;
  int n = 0;
  int k = 0;
  const void* a = nullptr;             // [m, k]
  const void* weight = nullptr;        // [n, k] in a forward, [k, n] in a backward
  const void* other_weight = nullptr;  // only for a GateEpilogue
  Rider rider;
  Fp8Scales fp8;
};

// out = a @ weight^T + bias, for FP8. In 16 bits, cuBLASLt has that.
struct PlainEpilogue {
  AnyVector bias;
  DType out_dtype = DType::kFloat32;  // the operands' or float32
  void* out = nullptr;
};

// hidden = dropout(activation(a @ weight^T + bias))
struct ActivationEpilogue {
  AnyVector bias;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  void* hidden = nullptr;
  // Optional: hidden's derivative, dropout included. It is all that the backward needs, and shares
  // its exponential with the value.
  void* slope = nullptr;
  void* product = nullptr;  // optional, in place of the slope: hidden can be recomputed from it too
  Fp8Matrix hidden_in_fp8;  // in place of `hidden`, with scales by groups
};

// grad = (a @ weight) * slope
struct SlopeEpilogue {
  const void* slope = nullptr;
  // For ReLU, `slope` is hidden itself, and the slope is `gate_scale` wherever that is positive.
  bool gated = false;
  float gate_scale = 1.F;
  void* grad = nullptr;
  float* bias_partials = nullptr;  // optional, [ceil(m / kGemmTileRows), n]: grad's column sums
  Fp8Matrix grad_in_fp8;           // in place of `grad`; ReLU's hidden is then FP8's values too
};

// The same, with the slope and hidden recomputed from the product of an ActivationEpilogue.
struct ReactivationEpilogue {
  const void* product = nullptr;
  AnyVector bias;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  void* hidden = nullptr;  // may be `product` itself
  void* grad = nullptr;
  float* bias_partials = nullptr;
};

// out = residual + drop_path(scale * dropout(a @ weight^T + bias))
struct ResidualEpilogue {
  AnyVector bias;
  Dropout dropout;
  DType stream_dtype = DType::kFloat32;  // of these two: the operands' or float32
  const void* residual = nullptr;
  void* out = nullptr;
  // These take no dropout.
  BranchScales scales;
  void* product = nullptr;  // optional, before its bias, for the scale's gradient
};

// hidden = activation(a @ weight^T) * (a @ other_weight^T)
struct GateEpilogue {
  Activation activation = Activation::kIdentity;
  void* hidden = nullptr;
  void* product = nullptr;  // optional, [m, 2 * n]: both, side by side
};

// The way back through that, where a @ weight is hidden's gradient.
struct GateGradientEpilogue {
  Activation activation = Activation::kIdentity;
  const void* product = nullptr;
  void* hidden = nullptr;        // optional: the forward's again
  void* grad_product = nullptr;  // may be `product` itself
};

// Both again, with their matrices in FP8 by groups. n is a multiple of kFp8Group.
struct Fp8GateEpilogue {
  Activation activation = Activation::kIdentity;
  Fp8Matrix hidden;
  Fp8Matrix product;  // optional
};

struct Fp8GateGradientEpilogue {
  Activation activation = Activation::kIdentity;
  Fp8Matrix product;
  Fp8Matrix grad_product;  // may be `product` itself
};

// out = a @ weight^T with its heads prepared. The runs are the query, the key and the value. The
// first two rotate, in halves of whole packs, and have RMS norms without a bias, or none.
struct HeadsEpilogue {
  int head_size = 0;      // a power of two from 16 to 256
  RotationTables tables;  // in the operands' dtype or float32
  HeadRun runs[kMostHeadRuns];
  int64_t pitch = 0;        // of these two, which may be wider than the GEMM
  void* product = nullptr;  // optional: before all that
  void* out = nullptr;
};

void launch_gemm(const GemmOperands& operands, const PlainEpilogue& epilogue, cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const HeadsEpilogue& epilogue, cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const GateEpilogue& epilogue, cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const GateGradientEpilogue& epilogue,
                 cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const Fp8GateEpilogue& epilogue,
                 cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const Fp8GateGradientEpilogue& epilogue,
                 cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const ActivationEpilogue& epilogue,
                 cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const SlopeEpilogue& epilogue, cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const ReactivationEpilogue& epilogue,
                 cudaStream_t stream);
void launch_gemm(const GemmOperands& operands, const ResidualEpilogue& epilogue,
                 cudaStream_t stream);

}  // namespace tileformer::hopper
