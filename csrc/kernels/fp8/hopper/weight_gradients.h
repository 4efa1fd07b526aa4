// Sums over tokens in FP8, for compute capability 9.0: several weights' gradients in one launch.
//
//   result = wide^T @ narrow
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"
#include "common/fp8.h"
#include "common/integer.h"

namespace tileformer::hopper {

constexpr int kMostWeightGradients = 8;
constexpr int kGradientTile = 256;  // a cluster's, each way
constexpr int kGradientClusterSize = 2;
constexpr int kStageTokens = 128;

struct WeightGradient {
  int tokens = 0;
  int wide_columns = 0;
  int narrow_columns = 0;
  Fp8Matrix wide;                             // by token, with scales of either kind
  const uint8_t* narrow = nullptr;            // transposed: [columns, tokens up to whole vectors]
  const uint8_t* narrow_exponents = nullptr;  // one for each token
  void* result = nullptr;
  DType dtype = DType::kFloat32;
  bool is_transposed = false;  // the result is narrow^T @ wide

  TILEFORMER_HOST_DEVICE int tiles_across() const {
    return ceil_div(narrow_columns, kGradientTile);
  }
  TILEFORMER_HOST_DEVICE int tiles() const {
    return ceil_div(wide_columns, kGradientTile) * tiles_across();
  }
};

// The first tiles are summed whole. Each of the rest is shared among several clusters, by tokens.
struct SharedTiles {
  int whole = 0;
  int shared = 0;
  int shares = 1;

  TILEFORMER_HOST_DEVICE int items() const { return whole + shared * shares; }
  int64_t scratch_floats() const {
    return int64_t{shared} * shares * kGradientTile * kGradientTile;
  }
};

struct WeightGradientParams {
  WeightGradient jobs[kMostWeightGradients];
  SharedTiles tiles;  // of all the jobs
  float* scratch = nullptr;
};

void launch_weight_gradients(const WeightGradientParams& params, cudaStream_t stream);

}  // namespace tileformer::hopper
