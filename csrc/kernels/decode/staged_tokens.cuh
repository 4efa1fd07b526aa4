// A tile's tokens in shared memory, a panel of their inputs at a time, and their norm.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/math.cuh"
#include "common/pack.cuh"
#include "common/warp.cuh"
#include "kernels/decode/projection_work.cuh"

namespace tileformer::decode {

// A norm's weight and bias lie after the tokens, as further rows.
template <class T>
class StagedTokens {
 public:
  __device__ __forceinline__ StagedTokens(const ProjectionParams& params,
                                          const ProjectionBlocks& blocks, const TileWork& work,
                                          char* shared)
      : params_(params), blocks_(blocks), work_(work), shared_(shared + params.tile.tokens_at()) {}

  __device__ __forceinline__ const char* step(int in_panel) const {
    return shared_ + in_panel * kStepBytes;
  }

  __device__ __forceinline__ void start_copying_vectors() const {
    if (params_.norm.weight != nullptr) copy(params_.norm.weight, work_.tokens, 1, 0);
    if (params_.norm.bias != nullptr) copy(params_.norm.bias, work_.tokens + 1, 1, 0);
  }

  __device__ __forceinline__ void start_copies(int first_step) const {
    copy(static_cast<const T*>(params_.x) + int64_t{work_.first_token} * params_.inputs, 0,
         work_.tokens, first_step);
  }

  __device__ __forceinline__ void await_copies() const {
    cute::cp_async_wait<0>();  // which commits them too
    __syncthreads();
  }

  // In place. If there are warps to spare, several share a token.
  __device__ __forceinline__ void normalise() const {
    __shared__ float means[kMostTileTokens], variances[kMostTileTokens];  // by token and warp
    const bool is_centred = params_.norm.kind == NormKind::kLayer;
    if (is_centred) add_up(means);
    const auto mean_of = [&](int token) { return is_centred ? average(means, token) : 0.f; };
    add_up(variances, mean_of);
    for_each_token([&](int token, int first) {
      const float mean = mean_of(token),
                  factor = rsqrtf(average(variances, token) + params_.norm.eps);
#pragma unroll 1
      for (int input = first; input < params_.inputs; input += stride())
        apply(token, input, mean, factor);
    });
    __syncthreads();
  }

 private:
  // Rows of the inputs' length. Past their end come zeros.
  __device__ __forceinline__ void copy(const void* rows, int first_row, int count,
                                       int first_step) const {
    const int row_bytes = params_.inputs * sizeof(T), pitch = params_.tile.token_pitch();
    const uint32_t target = cute::cast_smem_ptr_to_uint(shared_) + first_row * pitch;
#pragma unroll 1
    for (int i = threadIdx.x; i < count * blocks_.panel_chunks.value(); i += blockDim.x) {
      const int row = blocks_.panel_chunks.quotient(i),
                at = blocks_.panel_chunks.remainder(i) * kVectorBytes;
      const int from = first_step * kStepBytes + at;
      asm volatile(
          "{ .reg .pred outside; setp.ge.s32 outside, %2, %3;\n"
          "cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(target + row * pitch + at),
          "l"(static_cast<const char*>(rows) + (row * row_bytes + from)), "r"(from),
          "r"(row_bytes));
    }
  }

  __device__ __forceinline__ T* at(int row, int input) const {
    return reinterpret_cast<T*>(shared_ + row * params_.tile.token_pitch()) + input;
  }

  __device__ __forceinline__ Pack<T> pack_at(int row, int input) const {
    return Pack<T>::template load<true>(at(row, input), kPackSize);
  }

  __device__ __forceinline__ int stride() const {
    return blocks_.token_warps.value() * kWarpSize * kPackSize;
  }

  // Calls `visit(token, the lane's first input)`.
  template <class Visit>
  __device__ __forceinline__ void for_each_token(Visit visit) const {
    const int first =
        (blocks_.token_warps.remainder(work_.warp) * kWarpSize + lane_index()) * kPackSize;
#pragma unroll 1
    for (int token = blocks_.token_warps.quotient(work_.warp); token < work_.tokens;
         token += params_.tile.warps())
      visit(token, first);
  }

  // Of the inputs; or with `centre`, of their squared distances from it.
  template <class Centre = std::nullptr_t>
  __device__ __forceinline__ void add_up(float* parts, Centre centre = nullptr) const {
    for_each_token([&](int token, int first) {
      constexpr bool kSquares = !std::is_null_pointer_v<Centre>;
      float sums[2] = {}, mean = 0;
      if constexpr (kSquares) mean = centre(token);
#pragma unroll 1
      for (int input = first; input < params_.inputs; input += stride()) {
        const Pack<T> x = pack_at(token, input);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i)
          sums[i % 2] += kSquares ? (x[i] - mean) * (x[i] - mean) : x[i];
      }
      const float sum = reduce_over_warp(sums[0] + sums[1], Sum{});
      if (lane_index() == 0)
        parts[token * blocks_.token_warps.value() + blocks_.token_warps.remainder(work_.warp)] =
            sum;
    });
    __syncthreads();
  }

  __device__ __forceinline__ float average(const float* parts, int token) const {
    const int count = blocks_.token_warps.value();
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) sum += parts[token * count + i];
    return sum * blocks_.input_share;
  }

  __device__ __forceinline__ void apply(int token, int input, float mean, float factor) const {
    const InputNorm& norm = params_.norm;
    const Pack<T> x = pack_at(token, input);
    float y[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) y[i] = (x[i] - mean) * factor;
    if (norm.weight != nullptr) {
      const Pack<T> weight = pack_at(work_.tokens, input);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) y[i] *= weight[i] + norm.weight_offset;
    }
    if (norm.bias != nullptr) {
      const Pack<T> bias = pack_at(work_.tokens + 1, input);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) y[i] += bias[i];
    }
    Pack<T>(y).template store<true>(at(token, input), kPackSize);
  }

  const ProjectionParams& params_;
  const ProjectionBlocks& blocks_;
  const TileWork& work_;
  char* shared_;
};

}  // namespace tileformer::decode
