// The main loop and the epilogue that the three kernels share.
#pragma once

#include "common/warp_mma.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/portable/traits.cuh"

namespace tileformer::portable {

template <class Traits, class T>
__device__ __forceinline__ typename Traits::template Storage<T>& shared_storage() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<typename Traits::template Storage<T>*>(bytes);
}

template <class Traits, class T>
using ResidentOperand =
    TileOperand<T, typename Traits::ResidentTile, Traits::kWarpRows, Traits::kInRegisters>;

// This warp's first row within the block.
template <class Traits>
__device__ __forceinline__ int first_warp_row() {
  return threadIdx.x / kWarpSize * Traits::kWarpRows;
}

// Runs `compute(position, stage, needs)` on each step of `range` that `needs_at(position)` does not
// skip, while `fetch(position, stage)` brings the next one into the other stage. `ready()` runs
// once, when the copies that were started earlier have landed.
template <int kStep, class NeedsAt, class Fetch, class Ready, class Compute>
__device__ __forceinline__ void stream_steps(Span range, NeedsAt needs_at, Fetch fetch, Ready ready,
                                             Compute compute) {
  int next = range.begin;
  TileNeeds next_needs = kSkipTile;
  const auto fetch_next = [&](int stage) {
    while (next < range.end && (next_needs = needs_at(next)) == kSkipTile) next += kStep;
    if (next < range.end) fetch(next, stage);
  };
  fetch_next(0);
  await_copies();
  ready();
  for (int stage = 0; next < range.end; stage ^= 1) {
    const int position = next;
    const TileNeeds needs = next_needs;
    next += kStep;
    fetch_next(stage ^ 1);
    compute(position, stage, needs);
    await_copies();  // also: everybody has left `stage`, which the next fetch overwrites
  }
}

// Passes the warps' results through a resident tile, so that they leave in 16-byte rows.
template <class Traits, class T>
__device__ __forceinline__ void store_result(const typename Traits::Result& result, T* staging,
                                             const GlobalMatrix<T>& target) {
  using Tile = typename Traits::ResultTile;
  __syncthreads();
  store_accumulator<Tile>(staging, first_warp_row<Traits>(), result);
  __syncthreads();
  store_tile<Tile, kThreads>(staging, target);
}

}  // namespace tileformer::portable
