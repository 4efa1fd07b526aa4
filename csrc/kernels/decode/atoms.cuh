// The warp-wide operations that both kinds of cache are read with. tiles.h names the lanes.
#pragma once

#include "common/math.cuh"
#include "common/warp_mma.cuh"

namespace tileformer::decode {

// Weights reach 2 to this power before the softmax moves its peak, which it then seldom does.
constexpr int kPeakSlack = 3;

__device__ __forceinline__ int lane_quad() { return static_cast<int>(lane_index() / 4); }
__device__ __forceinline__ int lane_place() { return static_cast<int>(lane_index() % 4); }

// Over the eight lanes that hold the same query rows.
template <class Combine>
__device__ __forceinline__ float reduce_over_tokens(float value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < kWarpSize; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// `upper` and `lower` point at a lane's two columns of the result's rows `quad` and `quad + 8`.
template <class T>
__device__ __forceinline__ void multiply_atom(float* upper, float* lower, const uint32_t (&a)[4],
                                              const uint32_t (&b)[2]) {
  MmaAtom<T>::fma(upper[0], upper[1], lower[0], lower[1], a[0], a[1], a[2], a[3], b[0], b[1],
                  upper[0], upper[1], lower[0], lower[1]);
}

// From one token's weights in two query rows, as scores lie, to half of operand B.
template <class T>
__device__ __forceinline__ uint32_t weights_operand(float first_row, float second_row) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(transposed)
               : "r"(pack_pair<T>(first_row, second_row)));
  return transposed;
}

}  // namespace tileformer::decode
