// Attention over some of the keys, for four elements of one query row, and how such parts add up.
#pragma once

#include <cfloat>

#include "common/any_vector.cuh"
#include "common/math.cuh"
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
                                               int element) {
    if (element >= params.output_size) return;
    if (params.sinks.data != nullptr) {
      const int heads = params.problem.kv_heads * params.problem.head_ratio;
      add({{load_float(params.sinks, row % heads) * kLog2E, 1}});
    }
    const float factor = fast_reciprocal(weighting.total);
    const auto mean = [&](float sum) { return weighting.total == 0 ? 0.f : sum * factor; };
    const float means[] = {mean(sums.x), mean(sums.y), mean(sums.z), mean(sums.w)};
    store_quad(params.output, params.output_dtype, row * params.output_size + element, means);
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
  const int most = params.problem.wraps ? kLargestCount : params.problem.capacity;
  return min(max(__ldcg(params.lengths + sequence), 0), most);
}

}  // namespace tileformer::decode
