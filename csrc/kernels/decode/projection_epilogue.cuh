// What a block does with its tile of a projection, whose float32 sums are in shared memory.
#pragma once

#include "common/activation.cuh"
#include "common/any_vector.cuh"
#include "kernels/decode/projection_work.cuh"
#include "kernels/decode/row_writer.cuh"

namespace tileformer::decode {

// A thread takes four neighbouring outputs of a token at a time.
class TileSums {
 public:
  __device__ __forceinline__ TileSums(const ProjectionParams& params,
                                      const ProjectionBlocks& blocks, const TileWork& work,
                                      char* shared)
      : params_(params), blocks_(blocks), work_(work), shared_(shared) {}

  // Those of one warp in each group.
  __device__ __forceinline__ float* row(int member, int token) const {
    return reinterpret_cast<float*>(shared_) +
           (member * params_.tile.tokens + token) * params_.tile.sum_pitch();
  }

 protected:
  struct Quad {
    int token;
    int output;  // in the tile
    bool exists;
  };

  __device__ __forceinline__ Quad quad_at(int index) const {
    const int token = blocks_.output_quads.quotient(index),
              output = 4 * blocks_.output_quads.remainder(index);
    return {token, output, token < work_.tokens && output < work_.outputs};
  }

  __device__ __forceinline__ int quad_count() const {
    return work_.tokens * blocks_.output_quads.value();
  }

  __device__ __forceinline__ int64_t place_of(int token, int output_in_part) const {
    return int64_t{work_.first_token + token} * params_.y_columns +
           blocks_.first_columns[work_.part] + output_in_part;
  }

  // With the bias.
  __device__ __forceinline__ void add_up(float (&totals)[4], const Quad& quad,
                                         bool of_partner = false) const {
    const AnyVector& biases = params_.parts[work_.part + of_partner].bias;
    AnyQuad bias;
    bias.load(biases, work_.first_output + quad.output);
    const float* own = row(0, quad.token) + quad.output + (of_partner ? params_.tile.outputs : 0);
    const int stride = params_.tile.tokens * params_.tile.sum_pitch();
    float4 sum = {};
#pragma unroll 4
    for (int member = 0; member < params_.tile.group_warps; ++member) {
      const float4 part = *reinterpret_cast<const float4*>(own + member * stride);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    bias.read(biases.dtype, totals);
    totals[0] += sum.x, totals[1] += sum.y, totals[2] += sum.z, totals[3] += sum.w;
  }

  const ProjectionParams& params_;
  const ProjectionBlocks& blocks_;
  const TileWork& work_;
  char* shared_;
};

// residual + scale * activation(y), or a gate.
class RowEpilogue : public TileSums {
 public:
  using TileSums::TileSums;

  __device__ __forceinline__ void begin() const {}
  __device__ __forceinline__ void fetch() { fetch_residual(threadIdx.x); }

  template <class T>
  __device__ __forceinline__ void finish() {
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < quad_count(); index += blockDim.x) {
      const Quad quad = quad_at(index);
      if (index >= blockDim.x) fetch_residual(index);
      if (!quad.exists) continue;
      float y[4], factors[4] = {1, 1, 1, 1}, residual[4];
      add_up(y, quad);
      if (params_.gated) {
        add_up(factors, quad, true);
      } else if (params_.scale.data != nullptr) {
        AnyQuad scale;
        scale.load(params_.scale, work_.first_output + quad.output);
        scale.read(params_.scale.dtype, factors);
      }
      residual_.read(params_.residual.dtype, residual);
      with_activation<T>(params_.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < 4; ++i) y[i] = residual[i] + activation.value(y[i], factors[i]);
      });
      store_quad(params_.y, params_.y_dtype, place_of(quad.token, work_.first_output + quad.output),
                 y);
    }
  }

 private:
  __device__ __forceinline__ void fetch_residual(int index) {
    const Quad quad = quad_at(index);
    residual_.load(params_.residual, place_of(quad.token, work_.first_output + quad.output),
                   quad.exists);
  }

  AnyQuad residual_;
};

// A cluster's blocks take turns at the tokens. Each gathers its tokens' heads, and finishes them
// with a pack to a thread.
class HeadEpilogue : public TileSums {
 public:
  using TileSums::TileSums;

  // Announces that the block has started, and so can be written to.
  __device__ __forceinline__ void begin() const {
#if __CUDA_ARCH__ >= 900
    if (params_.tile.head_tiles > 1) asm volatile("barrier.cluster.arrive.relaxed;");
#endif
  }

  __device__ __forceinline__ void fetch() {
    const int own =
        RowLanes<1>(params_.tile.padded_head()).row_of(threadIdx.x) * params_.tile.head_tiles +
        work_.rank;
    exists_ = own < work_.tokens;
    token_ = work_.first_token + min(own, work_.tokens - 1);
    length_ = params_.y == nullptr ? params_.cache.lengths[blocks_.new_tokens.quotient(token_)] : 0;
  }

  template <class T>
  __device__ __forceinline__ void finish() {
    const HeadRun& run = params_.heads[work_.part];
    const RotationTables& tables = params_.tables;
    const RowLanes<1> lanes(params_.tile.padded_head());
    const int first = lanes.first_element(), size = params_.tile.head_tiles * params_.tile.outputs;
    const bool turns = run.rotates && first < tables.size;
    AnyQuad weight[2], cos[2], sin[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int angle = blocks_.table_rows.remainder(token_) * tables.size + first + 4 * i;
      weight[i].load(run.weight, first + 4 * i, first < size);
      cos[i].load(tables.cos, angle, turns), sin[i].load(tables.sin, angle, turns);
    }
    gather();
    if (!__any_sync(kWholeWarp, exists_)) return;

    const int sequence = blocks_.new_tokens.quotient(token_),
              rank = blocks_.new_tokens.remainder(token_);
    const Growth growth{length_, params_.new_tokens};
    Elements<1> x;
    x.load(head_of(lanes.row_of(threadIdx.x)), first, exists_ ? size : 0);
    if (run.norm != NormKind::kNone) normalise(x, lanes, weight, size);
    if (run.rotates) turn(x, lanes, cos, sin);
    if (params_.y == nullptr) {
      HeadWriter<1>(params_.cache, work_.part, sequence, work_.head, growth)
          .write(x, rank, rank, exists_);
      __syncwarp();
      if (exists_ && lanes.own == 0)
        growth.announce(params_.cache, sequence, blocks_.clusters * params_.new_tokens);
    } else if (exists_ && first < size) {
      const int64_t place = place_of(token_ - work_.first_token, work_.head * size + first);
#pragma unroll
      for (int i = 0; i < kPackSize; i += 4)
        store_quad(params_.y, params_.y_dtype, place + i, x.packs[0] + i);
    }
  }

 private:
  __device__ __forceinline__ float* head_of(int own_token) const {
    return reinterpret_cast<float*>(shared_ + params_.tile.heads_at()) +
           own_token * params_.tile.padded_head();
  }

  __device__ __forceinline__ void gather() const {
    [[maybe_unused]] const bool is_shared = params_.tile.head_tiles > 1;
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (is_shared) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
#pragma unroll 1
    for (int index = threadIdx.x; index < quad_count(); index += blockDim.x) {
      const Quad quad = quad_at(index);
      float y[4];
      add_up(y, quad);
      float* target = head_of(blocks_.cluster.quotient(quad.token)) +
                      work_.rank * params_.tile.outputs + quad.output;
#if __CUDA_ARCH__ >= 900
      if (is_shared)
        asm("mapa.u64 %0, %0, %1;" : "+l"(target) : "r"(blocks_.cluster.remainder(quad.token)));
#endif
      *reinterpret_cast<float4*>(target) = {y[0], y[1], y[2], y[3]};
    }
#if __CUDA_ARCH__ >= 900
    if (is_shared) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  // An RMS norm.
  __device__ __forceinline__ void normalise(Elements<1>& x, const RowLanes<1>& lanes,
                                            const AnyQuad (&weight)[2], int size) const {
    const HeadRun& run = params_.heads[work_.part];
    float sum = 0, factors[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum = fmaf(x[i], x[i], sum);
#pragma unroll 1
    for (int distance = 1; distance < lanes.count; distance *= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    const float scale = rsqrtf(__fdividef(sum, size) + run.eps);
    const float offset = run.weight.data == nullptr ? 1 : run.weight_offset;
    weight[0].read(run.weight.dtype, factors), weight[1].read(run.weight.dtype, factors + 4);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      x[i] = lanes.first_element() < size ? x[i] * scale * (factors[i] + offset) : 0;
  }

  __device__ __forceinline__ void turn(Elements<1>& x, const RowLanes<1>& lanes,
                                       const AnyQuad (&cos)[2], const AnyQuad (&sin)[2]) const {
    const RotationTables& tables = params_.tables;
    const int half = tables.size / (2 * kPackSize);  // in lanes
    const int partner = lane_index() + (lanes.own < half ? half : -half);
    float cosines[kPackSize], sines[kPackSize];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      cos[i].read(tables.cos.dtype, cosines + 4 * i), sin[i].read(tables.sin.dtype, sines + 4 * i);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float other = __shfl_sync(kWholeWarp, x[i], partner);
      if (lanes.own < 2 * half)
        x[i] = fmaf(x[i], cosines[i], (lanes.own < half ? -other : other) * sines[i]);
    }
  }

  int token_;  // among all
  int length_;
  bool exists_;
};

}  // namespace tileformer::decode
