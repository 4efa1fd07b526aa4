// A thread's place in its warp and block, and sums over a quad or a warp.
#pragma once

#include "common/integer.h"

namespace tileformer {

__device__ __forceinline__ unsigned lane_index() { return threadIdx.x % kWarpSize; }

// Through a shuffle, which tells the compiler that branches on it do not divide a warp.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
}

template <class Combine>
__device__ __forceinline__ float reduce_over_quad(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return combine(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

template <class Value, class Combine>
__device__ __forceinline__ Value reduce_over_warp(Value value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

}  // namespace tileformer
