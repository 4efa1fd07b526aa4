// Attention over some of the keys, for four elements of one query row, and how such parts add up.
#pragma once

#include <cfloat>

#include "common/math.cuh"
#include "common/pack.cuh"
#include "kernels/decode/decode.h"

namespace tileformer::decode {

constexpr int kPartialWidth = 4;

struct alignas(8) Weighting {
  float peak = -FLT_MAX;  // a key weighs 2^(score - peak); finite, so that differences are too
  float total = 0;
};

struct Partial {
  Weighting weighting;
  float4 sums = {};

  __device__ __forceinline__ void add(const Partial& other) {
    const float peak = fmaxf(weighting.peak, other.weighting.peak);
    const float own = fast_exp2(weighting.peak - peak);
    const float theirs = fast_exp2(other.weighting.peak - peak);
    const auto mix = [&](float a, float b) { return fmaf(a, own, b * theirs); };
    weighting = {peak, mix(weighting.total, other.weighting.total)};
    sums = {mix(sums.x, other.sums.x), mix(sums.y, other.sums.y), mix(sums.z, other.sums.z),
            mix(sums.w, other.sums.w)};
  }

  // A row that sees no key gives zeros.
  __device__ __forceinline__ void write_output(const AttentionParams& params, int64_t row,
                                               int element) const {
    const float factor = fast_reciprocal(weighting.total);
    const auto pair = [&](float a, float b) {
      if (weighting.total == 0) return 0U;
      return params.dtype == DType::kFloat16 ? pack_pair<__half>(a * factor, b * factor)
                                             : pack_pair<__nv_bfloat16>(a * factor, b * factor);
    };
    const int64_t index = (row * params.format.head_size + element) / kPartialWidth;
    static_cast<uint2*>(params.output)[index] = {pair(sums.x, sums.y), pair(sums.z, sums.w)};
  }
};

// The splits' parts in global memory: see scratch_floats.
class SplitParts {
 public:
  __device__ __forceinline__ SplitParts(const AttentionParams& params, int splits, int64_t row)
      : size_(params.format.head_size),
        sums_(params.scratch + row * splits * size_),
        weightings_(reinterpret_cast<Weighting*>(params.scratch +
                                                 params.problem.output_rows() * splits * size_) +
                    row * splits) {}

  __device__ __forceinline__ void write(int split, int element, const Partial& part) const {
    *reinterpret_cast<float4*>(sums_ + split * size_ + element) = part.sums;
    if (element == 0) weightings_[split] = part.weighting;
  }

  __device__ __forceinline__ Partial read(int split, int element) const {
    return {weightings_[split], *reinterpret_cast<const float4*>(sums_ + split * size_ + element)};
  }

 private:
  int64_t size_;
  float* sums_;
  Weighting* weightings_;
};

// Past L1, which may hold an old length until the kernel has waited for its predecessor.
__device__ __forceinline__ int length_of(const AttentionParams& params, int64_t sequence) {
  return min(max(__ldcg(params.lengths + sequence), 0), params.problem.capacity);
}

}  // namespace tileformer::decode
