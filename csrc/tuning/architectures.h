// The measured thresholds, in a row for each architecture. The cost rules beside this file are for
// kernels that only compute capability 9.0 has.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tileformer::tuning {

constexpr int64_t kMebibyte = int64_t{1} << 20;

struct Architecture {
  bool has_hopper_kernels;
  int64_t cached_attention_sums;  // the most bytes of a backward's partial sums that stay in L2
  int64_t cached_weight_parts;    // likewise, of weights that are split before their GEMMs run
  // A pass of up to so many bytes is bound by the host. It takes all of its memory beforehand, so
  // that it can be replayed, even where that raises its peak. Autograd adds to the host's share.
  int64_t host_bound_bytes;
  int64_t host_bound_training_bytes;
  int shared_bytes;  // of a multiprocessor, at the least
};

// Measured on an H100.
constexpr Architecture kHopper{true,           28 * kMebibyte,  24 * kMebibyte,
                               40 * kMebibyte, 128 * kMebibyte, 228 * 1024};
// None of these has been timed. They have about half of an H100's bandwidth, or less.
constexpr Architecture kOthers{false, 0, 0, 20 * kMebibyte, 64 * kMebibyte, 100 * 1024};

// Code for sm_90a runs on no other compute capability, later ones included.
constexpr const Architecture& architecture(int capability) {
  return capability == 90 ? kHopper : kOthers;
}

}  // namespace tileformer::tuning
