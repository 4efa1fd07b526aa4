// One row of a float32 result, by a warp, with ordinary multiply-adds. It is slow, and serves the
// rows that came out of the split products as inf or NaN: those that only the split's scale
// overflowed get their true values, and the others have inf and NaN where float32 puts them.
#pragma once

#include "common/activation.cuh"
#include "kernels/feed_forward/hopper/block.cuh"

namespace tileformer::feed_forward {

struct PlainUnit {
  float hidden = 0.f;
  float grad = 0.f;  // of the activation's argument
};

template <class K>
__device__ __forceinline__ PlainUnit plain_unit(const Operands& p, int token, int unit) {
  const int width = p.shape.width;
  const auto dot = [&](const void* tokens, const float* weights, int64_t stride) {
    const float* row = static_cast<const float*>(tokens) + int64_t{token} * width;
    float sum = 0.f;
#pragma unroll 2
    for (int i = 0; i < width; ++i) sum = fmaf(row[i], weights[i * stride], sum);
    return sum;
  };
  const float x = dot(p.input, static_cast<const float*>(p.up_weight) + int64_t{unit} * width, 1) +
                  Bias(p, unit).value();
  const float grad =
      K::kPass == Pass::kForward
          ? 0.f
          : dot(p.grad_branch, static_cast<const float*>(p.down_weight) + unit, p.shape.hidden);
  const WordPlace place{token, static_cast<uint32_t>(unit / kKeepWordBits)};
  const uint32_t bit = 1U << unit % kKeepWordBits;
  PlainUnit result;
  if constexpr (K::kGated) {
    if (gate_word(p, place) & bit) result = {x * p.dropout.scale, grad * p.dropout.scale};
  } else {
    const bool kept =
        !p.dropout.active() || (p.dropout.keep_word(p.dropout.key(), token, place.word) & bit);
    const float factor = kept ? p.dropout.scale : 0.f;
    with_activation<float>(p.activation, [&](auto function) {
      result = {function.value(x, factor), function.backward(x, grad * factor)};
    });
  }
  return result;
}

// A lane has every 32nd column of the row.
class PlainRow {
 public:
  // Adds the lanes' factors times `count` rows of a matrix, which start at `first`.
  __device__ __forceinline__ void add(float factor, const void* matrix, int first, int count,
                                      int64_t row_stride, int64_t column_stride, int width) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = min(c * kWarpSize + static_cast<int>(lane_index()), width - 1);
      const float* source =
          static_cast<const float*>(matrix) + first * row_stride + column * column_stride;
      float run = 0.f;
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        run = fmaf(__shfl_sync(kWholeWarp, factor, i), source[i * row_stride], run);
      }
      sums_[c] += run;
    }
  }

  __device__ __forceinline__ void store(const Target& target, int64_t row, int width) const {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int column = c * kWarpSize + lane_index();
      if (target.data == nullptr || column >= width) continue;
      float& element = static_cast<float*>(target.data)[row * width + column];
      element = target.add ? element + static_cast<float>(sums_[c]) : sums_[c];
    }
  }

 private:
  static constexpr int kColumns = widest(DType::kFloat32) / kWarpSize;
  double sums_[kColumns] = {};
};

template <class K>
__device__ __forceinline__ void compute_plainly(const PassParams& params, const BlockWork& work,
                                                int row) {
  const Operands& p = params.operands;
  const auto [dtype, tokens, width, hidden] = p.shape;
  const int end = min(work.end_step * kTileSize, K::kHoldsWeights ? tokens : hidden);
  const int lane = lane_index();
  PlainRow result, down_weight;
  double up_bias = 0;
#pragma unroll 1
  for (int first = work.first_step * kTileSize; first < end; first += kWarpSize) {
    const int count = min(end - first, kWarpSize);
    PlainUnit own;
    if (lane < count) {
      own = plain_unit<K>(p, K::kHoldsWeights ? first + lane : row,
                          K::kHoldsWeights ? row : first + lane);
    }
    if constexpr (K::kPass == Pass::kForward) {
      result.add(own.hidden, p.down_weight, first, count, 1, hidden, width);
      const uint32_t gates = __ballot_sync(kWholeWarp, own.hidden != 0.f);
      if (p.gates != nullptr && lane == 0) {
        gate_word(p, {row, static_cast<uint32_t>(first / kKeepWordBits)}) = gates;
      }
    } else {
      result.add(own.grad, K::kHoldsWeights ? p.input : p.up_weight, first, count, width, 1, width);
    }
    if constexpr (K::kHoldsWeights) {
      down_weight.add(own.hidden, p.grad_branch, first, count, width, 1, width);
      up_bias += own.grad;
    }
  }
  __syncwarp();  // the target may be the gradient that was just read
  const int64_t place = int64_t{work.share} * (K::kHoldsWeights ? hidden : tokens) + row;
  result.store(params.rows, place, width);
  if constexpr (K::kHoldsWeights) {
    down_weight.store({params.down_weight}, place, width);
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      up_bias += __shfl_xor_sync(kWholeWarp, up_bias, distance);
    }
    if (params.up_bias != nullptr && lane == 0) params.up_bias[place] = up_bias;
  }
}

}  // namespace tileformer::feed_forward
