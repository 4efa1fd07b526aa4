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

// The block's first kGroups warpgroups go round in turn. Left to themselves, they share the tensor
// cores evenly, finish together, and then all leave them idle.
template <int kGroups>
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  __device__ __forceinline__ void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + group_), "n"(2 * kGroupThreads));
  }

  __device__ __forceinline__ void pass() const {
    const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(kFirstBarrier + next), "n"(2 * kGroupThreads));
  }

  // After as many turns in every group.
  __device__ __forceinline__ void finish() const {
    if (group_ == 0) take();
  }

 private:
  static constexpr int kFirstBarrier = 1;  // __syncthreads has 0
  int group_;
};

// A kernel without static shared memory gets its dynamic share at a multiple of 1024 bytes, which
// the swizzle needs.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kSharedMemoryLimit);
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Storage*>(aligned_bytes);
}

}  // namespace tileformer::hopper
