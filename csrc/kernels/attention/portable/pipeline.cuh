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

template <class Traits, class T, bool kInRegisters = Traits::kKept == Kept::kAll>
using ResidentOperand =
    TileOperand<T, typename Traits::ResidentTile, Traits::kWarpRows, kInRegisters>;

// This warp's first row within the block.
template <class Traits>
__device__ __forceinline__ int first_warp_row() {
  return warp_index() * Traits::kWarpRows;
}

// The steps of `range` that `needs_at(position)` does not skip.
template <int kStep, class NeedsAt>
struct Steps {
  Span range;
  NeedsAt needs_at;
  TileNeeds needs = 0;

  __device__ __forceinline__ Steps(Span whole, NeedsAt at) : range(whole), needs_at(at) { find(); }
  __device__ __forceinline__ bool has_more() const { return range.begin < range.end; }
  __device__ __forceinline__ int position() const { return range.begin; }
  __device__ __forceinline__ void advance() { range.begin += kStep, find(); }

 private:
  __device__ __forceinline__ void find() {
    while (has_more() && (needs = needs_at(range.begin)) == kSkipTile) range.begin += kStep;
  }
};

// Runs `compute(position, stage, needs)` on each step, while `fetch(position, stage)` brings the
// next one into the other stage. `ready()` runs once, when the copies that were started earlier
// have landed.
template <class OwnSteps, class Fetch, class Ready, class Compute>
__device__ __forceinline__ void stream_steps(OwnSteps next, Fetch fetch, Ready ready,
                                             Compute compute) {
  if (next.has_more()) fetch(next.position(), 0);
  await_copies();
  ready();
  for (int stage = 0; next.has_more(); stage ^= 1) {
    const int position = next.position();
    const TileNeeds needs = next.needs;
    next.advance();
    if (next.has_more()) fetch(next.position(), stage ^ 1);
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
