// A ring of shared-memory stages that one role fills and others use, in step through mbarriers.
#pragma once

#include <cute/arch/util.hpp>

#include "common/integer.h"

namespace tileformer::hopper {

class Barrier {
 public:
  __device__ __forceinline__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // The phase then also waits for this many bytes from TMA.
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // At the same barrier in another block of the cluster, or in this one.
  __device__ __forceinline__ void arrive_in_block(unsigned rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Whether `wait` would pass. Asked early, its answer arrives while other work goes on.
  __device__ __forceinline__ bool test(uint32_t parity) {
    uint32_t passes;
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "selp.b32 %0, 1, 0, done; }"
        : "=r"(passes)
        : "r"(address()), "r"(parity)
        : "memory");
    return passes;
  }

  __device__ __forceinline__ uint64_t* word() { return &word_; }

 private:
  __device__ __forceinline__ uint32_t address() { return cute::cast_smem_ptr_to_uint(&word_); }

  uint64_t word_;
};

// A wait in two halves. Shared memory answers only after the products that a warp has started, so
// the question is best asked before them.
class EarlyWait {
 public:
  __device__ __forceinline__ EarlyWait(Barrier& barrier, uint32_t parity)
      : barrier_(barrier), parity_(parity), has_passed_(barrier.test(parity)) {}

  __device__ __forceinline__ void finish() const {
    if (__builtin_expect(!has_passed_, false)) barrier_.wait(parity_);
  }

 private:
  Barrier& barrier_;
  uint32_t parity_;
  bool has_passed_;
};

// After the barriers are initialised, and before the block or cluster synchronises.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Between ordinary stores to shared memory and wgmma reading them, and between ordinary loads and
// TMA overwriting what they read.
__device__ __forceinline__ void fence_for_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kStages>
class Ring {
 public:
  // Each thread keeps its own.
  struct Position {
    int stage = 0;
    uint32_t lap = 0;  // its parity

    __device__ __forceinline__ void advance() {
      if (++stage == kStages) stage = 0, lap ^= 1;
    }

    __device__ __forceinline__ Position next() const {
      Position after = *this;
      return after.advance(), after;
    }
  };

  __device__ __forceinline__ void initialise(int fillers, int users) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].initialise(fillers);
      empty_[stage].initialise(users);
    }
  }

  __device__ __forceinline__ Barrier& full(Position at) { return full_[at.stage]; }
  __device__ __forceinline__ Barrier& empty(Position at) { return empty_[at.stage]; }

  // On the first lap this passes at once.
  __device__ __forceinline__ void await_empty(Position at) { empty(at).wait(at.lap ^ 1); }
  __device__ __forceinline__ void await_full(Position at) { full(at).wait(at.lap); }

  __device__ __forceinline__ EarlyWait ask_empty(Position at) { return {empty(at), at.lap ^ 1}; }
  __device__ __forceinline__ EarlyWait ask_full(Position at) { return {full(at), at.lap}; }

  // By every thread that uses the stage. One arrival a warp would do, but racecheck cannot follow
  // it.
  __device__ __forceinline__ void release(Position& at) {
    empty(at).arrive();
    at.advance();
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

}  // namespace tileformer::hopper
