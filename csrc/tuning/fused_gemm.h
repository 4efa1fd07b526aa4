// When a GEMM with a fused epilogue beats cuBLASLt followed by an elementwise pass. The constants
// are fitted to an H100's times for widths from 128 to 1280, and 1024 to 16384 tokens.
#pragma once

#include "common/integer.h"
#include "kernels/gemm/hopper/fused_gemm.h"

namespace tileformer::tuning {

inline int64_t fused_tiles(int64_t m, int64_t n) {
  return ceil_div(m, hopper::kGemmTileRows) * ceil_div(n, hopper::kGemmTileColumns);
}

// The passes that it saves are as dear as the GEMM, so it wins once half the GPU has a tile.
inline bool fused_activation_is_faster(const hopper::GemmOperands& p) {
  return fused_tiles(p.m, p.n) >= 64;
}

inline bool fused_gate_is_faster(const hopper::GemmOperands& p, bool is_backward) {
  return fused_tiles(p.m, is_backward ? p.n : 2 * p.n) >= 64;
}

// Here the sum is long and the pass cheap, so a last round of tiles that leaves multiprocessors
// idle can cost more than is saved. `spared_bytes` is what other kernels no longer move for each
// output. Both estimates are in microseconds.
inline bool fused_residual_is_faster(const hopper::GemmOperands& p, int64_t spared_bytes,
                                     int multiprocessors) {
  const auto rounds = static_cast<double>(ceil_div(fused_tiles(p.m, p.n), multiprocessors));
  const double outputs = static_cast<double>(p.m) * p.n;
  const double fused = rounds * (0.0104 * p.k + 3.5) + 8;
  const double separate =
      2 * outputs * p.k / 720e6 + outputs * static_cast<double>(spared_bytes) / 4e6;
  return fused < separate;
}

// That spares a read and a write of the queries and keys, and beside adapters another of all three.
inline bool fused_heads_are_faster(const hopper::GemmOperands& p, bool is_adapted,
                                   int multiprocessors) {
  return fused_residual_is_faster(p, is_adapted ? 8 : 4, multiprocessors);
}

}  // namespace tileformer::tuning
