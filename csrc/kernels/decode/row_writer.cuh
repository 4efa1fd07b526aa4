// From a head's floats to its row in a cache. A lane holds a pack or two, and whole warps take
// part. Each step rounds as the same step in kv_format.py does, so that both write the same bytes.
#pragma once

#include "common/math.cuh"
#include "common/pack.cuh"
#include "kernels/decode/append.h"
#include "kernels/decode/plan.h"

namespace tileformer::decode {

constexpr float kLargestHalf = 65504;

template <int kPacks>
struct Elements {
  static constexpr int kCount = kPacks * kPackSize;
  float packs[kPacks][kPackSize];

  __device__ __forceinline__ float& operator[](int i) {
    return packs[i / kPackSize][i % kPackSize];
  }

  // Zeros from `size` on.
  template <class T>
  __device__ __forceinline__ void load(const T* row, int first, int size) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int at = first + pack * kPackSize;
      const auto loaded = Pack<T>::template load<true>(row + at, at < size ? kPackSize : 0);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) packs[pack][i] = loaded[i];
    }
  }
};

// The lanes of a warp that hold one row.
template <int kPacks>
struct RowLanes {
  int count;
  int own;

  __device__ __forceinline__ explicit RowLanes(int head_size)
      : count(head_size / Elements<kPacks>::kCount), own(threadIdx.x & (count - 1)) {}

  __device__ __forceinline__ int first_element() const { return own * Elements<kPacks>::kCount; }
  __device__ __forceinline__ unsigned row_of(unsigned thread) const {
    return thread >> (__ffs(count) - 1);
  }
};

template <int kPacks>
__device__ __forceinline__ void rotate(Elements<kPacks>& x, const RowLanes<kPacks>& lanes) {
#pragma unroll
  for (int distance = 1; distance < x.kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < x.kCount; ++i) {
      if (i & distance) continue;
      const float first = x[i], second = x[i + distance];
      x[i] = first + second, x[i + distance] = first - second;
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes.count; distance *= 2) {
    const float sign = lanes.own & distance ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < x.kCount; ++i)
      x[i] = fmaf(x[i], sign, __shfl_xor_sync(kWholeWarp, x[i], distance));
  }
  const int size = lanes.count * x.kCount;
  const float norm = size == 64 ? 0x1p-3f : size == 128 ? 0x1.6a09e6p-4f : 0x1p-4f;
#pragma unroll
  for (int i = 0; i < x.kCount; ++i) x[i] = __fmul_rn(x[i], norm);
}

// The quotient rounded to the nearest, by Markstein's correction of a product with the reciprocal.
__device__ __forceinline__ float divide(float dividend, float divisor, float reciprocal) {
  const float rough = __fmul_rn(dividend, reciprocal);
  return fmaf(fmaf(-rough, divisor, dividend), reciprocal, rough);
}

// Rounded to the nearest: one step of Newton's is enough for a divisor of eleven bits.
__device__ __forceinline__ float reciprocal_of_half(float x) {
  const float rough = fast_reciprocal(x);
  return fmaf(rough, fmaf(-x, rough, 1.f), rough);
}

__device__ __forceinline__ float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The offset rounds down and the scale up, so that the codes span the whole group.
template <int kPacks>
__device__ __forceinline__ void quantize(char* row, bool is_stored, Elements<kPacks>& x, int groups,
                                         const RowLanes<kPacks>& lanes) {
  constexpr uint32_t kNanHeader = 0x7e007e00;
  float low = x[0], high = x[0];
#pragma unroll
  for (int i = 1; i < x.kCount; ++i) low = fminf(low, x[i]), high = larger_or_nan(high, x[i]);
  const int group_lanes = lanes.count >> (__ffs(groups) - 1);
#pragma unroll 1
  for (int distance = 1; distance < group_lanes; distance *= 2) {
    low = fminf(low, __shfl_xor_sync(kWholeWarp, low, distance));
    high = larger_or_nan(high, __shfl_xor_sync(kWholeWarp, high, distance));
  }
  if (!is_stored) return;
  const bool fits = high <= kLargestHalf && low >= -kLargestHalf;
  const __half offset = __float2half_rd(__fadd_rn(low, 0.f));  // never minus zero
  const float floor = __half2float(offset);
  const __half scale =
      __float2half_ru(divide(fabsf(high - floor), kLargestCode, 1.f / kLargestCode));
  const float step = __half2float(scale), reciprocal = reciprocal_of_half(step);

  // Adding 2^23 rounds to a whole number, and leaves it in the lowest bits. No quotient
  // reaches 15.5.
  constexpr float kWhole = 0x1p23f;
  auto* words = reinterpret_cast<uint32_t*>(row);
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float code = __fadd_rn(divide(x.packs[pack][i] - floor, step, reciprocal), kWhole);
      codes += (__float_as_uint(code) - __float_as_uint(kWhole)) << (4 * i);
    }
    words[groups + kPacks * lanes.own + pack] = fits && step > 0 ? codes : 0;
  }
  if ((lanes.own & (group_lanes - 1)) == 0) {
    const uint32_t header = __half_as_ushort(scale) | uint32_t{__half_as_ushort(offset)} << 16;
    words[lanes.own >> (__ffs(group_lanes) - 1)] = fits ? header : kNanHeader;
  }
}

// What a call adds to one sequence.
struct Growth {
  int length;  // before it
  int count;

  __device__ __forceinline__ bool fits(const CacheWrite& cache) const {
    return cache.lengths == nullptr ||
           (length >= 0 &&
            int64_t{length} + count <= (cache.wraps ? kLargestCount : cache.capacity));
  }

  // Each of `readers` calls this once it has read the length. The last of them moves it on.
  __device__ __forceinline__ void announce(const CacheWrite& cache, int64_t sequence,
                                           unsigned readers) const {
    if (fits(cache) && atomicInc(cache.arrivals + sequence, readers - 1) == readers - 1)
      cache.lengths[sequence] = length + count;
  }
};

// One head of one sequence, token by token. All rows of a warp are of one kind.
template <int kPacks>
class HeadWriter {
 public:
  __device__ __forceinline__ HeadWriter(const CacheWrite& cache, int kind, int64_t sequence,
                                        int head, const Growth& growth)
      : cache_(cache),
        lanes_(cache.format.head_size),
        growth_(growth),
        first_row_(cache.targets[kind].at(sequence, 0, head)),
        stride_(cache.targets[kind].token_stride),
        is_query_(kind == kQueries),
        is_centred_(kind == kKeys && cache.centres != nullptr),
        rotates_(cache.rotate && kind != kValues),
        fits_(growth.fits(cache)) {
    const int size = cache.format.head_size;
    if (is_centred_)
      centre_.load(cache.centres + (sequence * cache.heads[kKeys] + head) * size,
                   lanes_.first_element(), size);
  }

  // `rank` counts among the tokens that the sequence keeps, and is negative for any other.
  __device__ __forceinline__ void write(Elements<kPacks>& x, int token, int rank, bool exists) {
    if (is_centred_) {
#pragma unroll
      for (int i = 0; i < x.kCount; ++i) x[i] -= centre_[i];
    }
    if (rotates_) rotate(x, lanes_);
    if (is_query_) return store(x, token, exists, fits_ ? 1 : NAN);
    bool is_stored = exists && fits_ && rank >= 0;
    int row = growth_.length + rank;
    if (cache_.wraps) {
      is_stored &= growth_.count - rank <= cache_.capacity;
      row %= static_cast<int>(cache_.capacity);
    }
    if (cache_.format.groups == 0) return store(x, row, is_stored, 1);
    quantize(first_row_ + row * stride_, is_stored, x, cache_.format.groups, lanes_);
  }

 private:
  __device__ __forceinline__ void store(Elements<kPacks>& x, int row, bool is_stored,
                                        float factor) const {
#pragma unroll
    for (int i = 0; i < x.kCount; ++i) x[i] *= factor;
    const auto store_as = [&]<class T>(T) {
      T* const first = reinterpret_cast<T*>(first_row_ + row * stride_) + lanes_.first_element();
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        Pack<T>(x.packs[pack]).store_if(is_stored, first + pack * kPackSize);
    };
    cache_.dtype == DType::kFloat16 ? store_as(__half{}) : store_as(__nv_bfloat16{});
  }

  const CacheWrite& cache_;
  RowLanes<kPacks> lanes_;
  Growth growth_;
  char* first_row_;
  int64_t stride_;
  bool is_query_;
  bool is_centred_;
  bool rotates_;
  bool fits_;
  Elements<kPacks> centre_;
};

}  // namespace tileformer::decode
