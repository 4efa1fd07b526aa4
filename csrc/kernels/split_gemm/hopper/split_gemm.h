// float32 GEMMs on the tensor cores of compute capability 9.0, at float32's accuracy. Each operand
// is split in three bfloat16 parts, and the six products that float32 can see are summed.
//
// The right operand is split beforehand, by `launch_split_right`. The left one is split in
// registers, so it should be the larger. Matrices are contiguous and 16-byte aligned, with widths
// that are positive multiples of kSplitWidthMultiple.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/activation.h"
#include "common/dropout.h"

namespace tileformer::hopper {

constexpr int kSplitWidthMultiple = 4;
constexpr int kSplitTileRows = 128;
constexpr int kSplitDepth = 64;    // the terms of a run, which the tensor cores sum by themselves
constexpr int kSplitSumRows = 16;  // that make one row of partial column sums

// The product of left [m, k] and right [k, n], and how it is divided among blocks.
struct SplitShape {
  int m = 0;
  int n = 0;
  int k = 0;
  int tile_columns = 128;  // or 64
  int shares = 1;          // blocks that each take a share of a tile's runs

  TILEFORMER_HOST_DEVICE int runs() const { return ceil_div(k, kSplitDepth); }
  TILEFORMER_HOST_DEVICE int row_tiles() const { return ceil_div(m, kSplitTileRows); }
  TILEFORMER_HOST_DEVICE int column_tiles() const { return ceil_div(n, tile_columns); }
};

struct SplitOperands {
  SplitShape shape;
  const float* left = nullptr;
  const float* right = nullptr;
  bool right_transposed = false;  // stored as [n, k]
  void* parts = nullptr;          // the right operand's: split_parts_bytes(shape), 16-byte aligned
  float* share_products = nullptr;  // [shares, m, n], with several
};

// out = residual + dropout(activation(product + bias)). With several shares, it takes only the bias
// and the residual.
struct SplitForward {
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  const float* residual = nullptr;  // may be `out` itself
  float* product = nullptr;         // optional
  float* out = nullptr;
};

// out = product * the derivative of dropout(activation(source + bias)). It takes one share.
struct SplitBackward {
  const float* source = nullptr;
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  Dropout dropout;
  float* out = nullptr;
  float* bias_partials = nullptr;  // optional, [ceil(m / kSplitSumRows), n]: out's column sums
};

// out = product, for a left operand that is stored as [k, m].
struct SplitOuter {
  float* out = nullptr;
  bool out_transposed = false;  // stored as [n, m]
};

size_t split_parts_bytes(const SplitShape& shape);

// Fills the parts of several GEMMs, as shared memory will hold them, with zeros past the edges.
constexpr int kMostSplitTogether = 4;
void launch_split_right(std::span<const SplitOperands> gemms, cudaStream_t stream);

void launch_split_gemm(const SplitOperands& operands, SplitForward epilogue, cudaStream_t stream);
void launch_split_gemm(const SplitOperands& operands, SplitBackward epilogue, cudaStream_t stream);
void launch_split_gemm(const SplitOperands& operands, SplitOuter epilogue, cudaStream_t stream);

}  // namespace tileformer::hopper
