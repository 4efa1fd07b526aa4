// Warp specialisation: each warpgroup of a block has one role, and the registers that it needs.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/util.hpp>

#include "common/hopper/descriptor.cuh"
#include "common/warp.cuh"

namespace tileformer::hopper {

// A block starts with the same count, `kAtLaunch`, in every thread.
template <int kCount, int kAtLaunch>
__device__ __forceinline__ void set_register_count() {
  if constexpr (kCount > kAtLaunch) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else if constexpr (kCount < kAtLaunch) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
}

// A kernel without static shared memory gets its dynamic share at a multiple of 1024 bytes, which
// the swizzle needs.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kSharedMemoryLimit);
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Storage*>(aligned_bytes);
}

}  // namespace tileformer::hopper
