// What the backward reads and writes per query: its terms, and its gradient.
#pragma once

#include "common/math.cuh"
#include "kernels/attention/portable/float32/rows.cuh"
#include "kernels/attention/portable/float32/traits.cuh"

namespace tileformer::portable::float32 {

constexpr int kLanesPerQuery = 2;  // between them they read whole 32-byte sectors

// The terms of one row, by two neighbouring lanes; zeros past the end. The whole warp calls this.
__device__ __forceinline__ RowTerms row_terms(const Rows& grad_out, const Rows& out,
                                              const RowStatistics* statistics, int row,
                                              bool aligned) {
  using Values = Run<kVectorFloats>;
  constexpr float kRounding = 0x1p-20f;        // bounds a split product's error, with this sum's
  constexpr float kLeastRounding = 0x1p-145f;  // and this does among subnormal numbers
  const RowStatistics own = row < out.rows ? statistics[row] : RowStatistics{};
  float sums[kVectorFloats] = {};
  float lost = 0.f;  // to their rounding, which the difference from grad_prob would magnify
  float rounding = kLeastRounding;
  const auto add_all = [&](auto is_aligned) {
    const int columns = row < out.rows ? out.columns : 0;
#pragma unroll(is_aligned ? 4 : 1)
    for (int column = threadIdx.x % kLanesPerQuery * kVectorFloats; column < columns;
         column += kLanesPerQuery * kVectorFloats) {
      const Values a = Values::read(grad_out.from(row, column).data, columns - column, is_aligned);
      const Values b = Values::read(out.from(row, column).data, columns - column, is_aligned);
#pragma unroll
      for (int e = 0; e < kVectorFloats; ++e) {
        const float before = sums[e];
        sums[e] = fmaf(a.at[e], b.at[e], before);
        lost += fmaf(a.at[e], b.at[e], before - sums[e]);
        rounding = fmaf(fabsf(a.at[e] * b.at[e]), kRounding, rounding);
      }
    }
  };
  aligned ? add_all(std::true_type{}) : add_all(std::false_type{});
  const auto over_pair = [](auto value) { return value + __shfl_xor_sync(kWholeWarp, value, 1); };
  double total = isfinite(lost) ? lost : 0.f;
#pragma unroll
  for (const float sum : sums) total += sum;
  const auto expected_grad = static_cast<float>(over_pair(total));
  rounding = over_pair(rounding);
  // Where one key has all the weight, its gradient must cancel exactly: a huge query or key, which
  // is what makes such rows, would magnify any rest.
  return {own, expected_grad, own.inverse_total == 1.f ? rounding : 0.f};
}

// The hardware's atomic addition flushes subnormal numbers to zero. Next to this, they are nothing.
constexpr float kLeastFlushableAddend = 0x1p-100f;

__device__ __forceinline__ void add_atomically_in_full(float* target, float value) {
  if (value == 0.f) return;
  if (!(fabsf(value) < kLeastFlushableAddend)) return static_cast<void>(atomicAdd(target, value));
  auto* bits = reinterpret_cast<unsigned*>(target);
  for (unsigned seen = 0, assumed = 1; seen != assumed;) {
    assumed = seen;
    seen = atomicCAS(bits, assumed, __float_as_uint(__uint_as_float(assumed) + value));
  }
}

template <int kLength>
__device__ __forceinline__ void add_atomically(float* target, const float* values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kLength == 2) {
    atomicAdd(reinterpret_cast<float2*>(target), {values[0], values[1]});
  } else {
    atomicAdd(reinterpret_cast<float4*>(target), {values[0], values[1], values[2], values[3]});
  }
#else
#pragma unroll
  for (int e = 0; e < kLength; ++e) atomicAdd(target + e, values[e]);
#endif
}

// Stores or adds a warp's 16 rows of the query gradient. A lane's two are neighbours.
template <class Result>
__device__ __forceinline__ void put_grad_query(Result& result, const Rows& target, bool adds,
                                               bool aligned) {
  constexpr int kLength = Runs<Result::kColumns>::kLength;
  const auto put = [&](const float* values, float* address, int count) {
    Run<kLength> run;
    float least = INFINITY;
#pragma unroll
    for (int e = 0; e < kLength; ++e) least = fminf(least, fabsf(run.at[e] = values[e]));
    if (!adds) return run.write(address, count, aligned);
    if (aligned && least >= kLeastFlushableAddend) return add_atomically<kLength>(address, values);
#pragma unroll 1
    for (int e = 0; e < min(count, kLength); ++e) {
      add_atomically_in_full(address + e, run.at[0]);
#pragma unroll
      for (int k = 1; k < kLength; ++k) run.at[k - 1] = run.at[k];
    }
  };
  for_each_run<1>(result, target, 2 * fragment_row(lane_index(), 0), put);
}

}  // namespace tileformer::portable::float32
