// One warp's weights on their way through its stages, and their product with the staged tokens. The
// weights are operand A of the tensor cores, and eight tokens lie along N.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/decode/atoms.cuh"
#include "kernels/decode/projection.h"

namespace tileformer::decode {

constexpr int kTokenAtoms = kMostTileTokens / kAtomTokens;

// By atom; for outputs quad and quad + 8; for the atom's tokens 2 * place and 2 * place + 1.
using GroupSums = float[kTokenAtoms][2][2];

template <class T>
__device__ __forceinline__ void add_product(float (&sums)[2][2], const uint32_t (&a)[4],
                                            const uint32_t (&b)[2]) {
  multiply_atom<T>(sums[0], sums[1], a, b);
}

// float32 is the sum of two TF32 parts. Tensor cores truncate, so the long sum is not left to them.
template <>
__device__ __forceinline__ void add_product<float>(float (&sums)[2][2], const uint32_t (&a)[4],
                                                   const uint32_t (&b)[2]) {
  const auto part = [](uint32_t word, bool is_low) {
    uint32_t high, low;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high) : "r"(word));
    asm("cvt.rna.tf32.f32 %0, %1;"
        : "=r"(low)
        : "f"(__uint_as_float(word) - __uint_as_float(high)));
    return is_low ? low : high;
  };
  float d[4] = {};
#pragma unroll
  for (int term = 0; term < 3; ++term) {  // the two small ones first
    const bool low_a = term == 0, low_b = term == 1;
    cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(
        d[0], d[1], d[2], d[3], part(a[0], low_a), part(a[1], low_a), part(a[2], low_a),
        part(a[3], low_a), part(b[0], low_b), part(b[1], low_b), d[0], d[1], d[2], d[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] += d[i];
}

template <class T, bool kTransposed>
class WeightStream {
 public:
  using Layout = Stage<sizeof(T), kTransposed>;

  // The group has `outputs` of the part's, from `first_output` on.
  __device__ __forceinline__ WeightStream(const ProjectionParams& params, const WeightPart& part,
                                          int first_output, int outputs, int first_step,
                                          char* stages)
      : stages_(stages),
        stage_count_(params.tile.stages),
        step_inputs_(params.tile.group_warps * Layout::kInputs) {
    const auto own = Layout::copied(lane_index(), 0);
    const int output = first_output + own.output, input = first_step * Layout::kInputs + own.input;
    const int64_t first =
        kTransposed ? int64_t{input} * part.pitch + output : int64_t{output} * part.pitch + input;
    source_ = static_cast<const T*>(part.matrix) + first;
    pitch_ = part.pitch, outputs_left_ = outputs - own.output, inputs_left_ = params.inputs - input;
  }

  // What the first copies will read, if rows are outputs. This is safe whatever an earlier kernel
  // is writing.
  __device__ __forceinline__ void ask_l2() const {
    if (lane_index() % 8 != 0) return;  // one for each line of 128 bytes
#pragma unroll 1
    for (int input = 0; input < min(inputs_left_, stage_count_ * step_inputs_);
         input += step_inputs_) {
#pragma unroll 1
      for (int output = 0; output < outputs_left_; output += kCopyRows)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(source_ + int64_t{output} * pitch_ + input));
    }
  }

  // The next step. What lies past the last output or input is not read, and becomes zeros.
  __device__ __forceinline__ void start_copies(int stage) {
    const uint32_t target = cute::cast_smem_ptr_to_uint(stages_) + stage * kStageBytes;
    const int rows = kTransposed ? (outputs_left_ > 0 ? inputs_left_ : 0)
                                 : (inputs_left_ > 0 ? outputs_left_ : 0);
    const T* source = source_;
#pragma unroll
    for (int copy = 0; copy < Layout::kCopies; ++copy, source += kCopyRows * pitch_) {
      asm volatile(
          "{ .reg .pred outside; setp.le.s32 outside, %2, %3;\n"
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, outside; }" ::"r"(
              target + Layout::offset(Layout::copied(lane_index(), copy))),
          "l"(source), "r"(rows), "r"(copy * kCopyRows));
    }
    source_ += int64_t{step_inputs_} * (kTransposed ? pitch_ : 1), inputs_left_ -= step_inputs_;
  }

  // Each step has committed one group of copies, though it may be empty.
  __device__ __forceinline__ void await_oldest() const {
    static_assert(kMostStages == 3);
    cute::cp_async_wait<2>();
    if (stage_count_ < 3) cute::cp_async_wait<1>();
    if (stage_count_ < 2) cute::cp_async_wait<0>();
    __syncwarp();
  }

  // `tokens` is this step of the first one. Absent tokens repeat the last.
  __device__ __forceinline__ void multiply(GroupSums& sums, int stage, const char* tokens,
                                           int pitch, int count) const {
    constexpr int kAtoms = Layout::kInputs / Layout::kAtomInputs, kAtOnce = 4;
#pragma unroll
    for (int first = 0; first < kAtoms; first += kAtOnce) {
      uint32_t a[kAtOnce][4];
#pragma unroll
      for (int atom = 0; atom < kAtOnce; ++atom)
        read_weights(a[atom], stages_ + stage * kStageBytes, first + atom);
#pragma unroll
      for (int i = 0; i < kTokenAtoms; ++i) {
        if (i > 0 && i * kAtomTokens >= count) break;
        const int token = min(i * kAtomTokens + static_cast<int>(lane_index() % 8), count - 1);
        const char* row = tokens + token * pitch + (2 * first + lane_index() / 8) * kVectorBytes;
        uint32_t b[kAtOnce][2];
#pragma unroll
        for (int atom = 0; atom < kAtOnce; atom += 2)
          load_matrices<cute::SM75_U32x4_LDSM_N>(row + 2 * atom * kVectorBytes, b[atom][0],
                                                 b[atom][1], b[atom + 1][0], b[atom + 1][1]);
#pragma unroll
        for (int atom = 0; atom < kAtOnce; ++atom) add_product<T>(sums[i], a[atom], b[atom]);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kCopyRows = kWarpSize / Layout::kRowChunks;

  __device__ __forceinline__ static void read_weights(uint32_t (&a)[4], const char* stage,
                                                      int atom) {
    if constexpr (kTransposed && sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i] = *reinterpret_cast<const uint32_t*>(
            stage + Layout::offset(Layout::word(lane_index(), atom, i)));
    } else {
      using Read =
          std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
      load_matrices<Read>(stage + Layout::offset(Layout::matrix_row(lane_index(), atom)), a[0],
                          a[1], a[2], a[3]);
    }
  }

  char* stages_;
  int stage_count_;
  int step_inputs_;  // from one of this warp's steps to its next
  int pitch_;
  // Of the lane's first chunk in the next step.
  const T* source_;
  int outputs_left_;
  int inputs_left_;
};

}  // namespace tileformer::decode
