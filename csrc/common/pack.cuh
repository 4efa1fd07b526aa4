// Eight neighbouring elements, moved with 16-byte accesses and computed on as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/dtype.h"
#include "common/row_teams.h"

namespace tileformer {

// Rounds two floats into one register, `low` in the low half.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
__device__ __forceinline__ float unpack_pair(uint32_t word, bool high) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(__ushort_as_half(high ? word >> 16 : word));
  } else {
    return __uint_as_float(high ? word & 0xffff0000U : word << 16);
  }
}

// Without a branch, which would keep the compiler from overlapping the work on either side.
__device__ __forceinline__ void store_global_if(bool wanted, void* target, const uint32_t* words) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n"
      "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Elements stay in their memory form until they are read. So a thread can start several loads
// before it waits for the first, and 16-bit data takes half the registers.
template <class T>
class Pack {
 public:
  Pack() = default;

  __device__ __forceinline__ explicit Pack(const float (&values)[kPackSize]) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (kPerWord == 1) {
        words_[w] = __float_as_uint(values[w]);
      } else {
        words_[w] = pack_pair<T>(values[2 * w], values[2 * w + 1]);
      }
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = words_[i / kPerWord];
    if constexpr (kPerWord == 1) {
      return __uint_as_float(word);
    } else {
      return unpack_pair<T>(word, i % 2);
    }
  }

  // Makes the compiler drop the floats that it has unpacked so far, and unpack again after this.
  __device__ __forceinline__ void keep_packed() {
#pragma unroll
    for (uint32_t& word : words_) asm volatile("" : "+r"(word));
  }

  // Reads `count` elements; the rest are zero. kWhole promises an aligned `source`, a stride of 1,
  // and a count of 0 or kPackSize.
  template <bool kWhole>
  __device__ __forceinline__ static Pack load(const T* source, int count, int stride = 1) {
    Pack pack{};
    if (count == kPackSize && (kWhole || (stride == 1 && vector_aligned(source)))) {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        const uint4 vector = reinterpret_cast<const uint4*>(source)[w / 4];
        pack.words_[w] = vector.x, pack.words_[w + 1] = vector.y;
        pack.words_[w + 2] = vector.z, pack.words_[w + 3] = vector.w;
      }
    } else if constexpr (!kWhole) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const uint32_t bits = i < count ? reinterpret_cast<const Bits*>(source)[i * stride] : 0;
        pack.words_[i / kPerWord] |= bits << (i % kPerWord * 16);
      }
    }
    return pack;
  }

  template <bool kWhole>
  __device__ __forceinline__ void store(T* target, int count, int stride = 1) const {
    if (count == kPackSize && (kWhole || (stride == 1 && vector_aligned(target)))) {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        reinterpret_cast<uint4*>(target)[w / 4] = {words_[w], words_[w + 1], words_[w + 2],
                                                   words_[w + 3]};
      }
    } else if constexpr (!kWhole) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const Bits bits = words_[i / kPerWord] >> (i % kPerWord * 16);
        if (i < count) reinterpret_cast<Bits*>(target)[i * stride] = bits;
      }
    }
  }

  // To aligned global memory.
  __device__ __forceinline__ void store_if(bool wanted, T* target) const {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) store_global_if(wanted, target + w * kPerWord, words_ + w);
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = kPackSize / kPerWord;
  uint32_t words_[kWords];
};

// `count` elements of `vector` from `first` on; `absent` everywhere if there is no vector.
template <bool kWhole>
__device__ __forceinline__ void load_floats(float (&values)[kPackSize], const AnyVector& vector,
                                            int64_t first, int count, float absent = 0.f,
                                            int stride = 1) {
  const auto read = [&](auto element) {
    using T = decltype(element);
    const auto pack =
        Pack<T>::template load<kWhole>(static_cast<const T*>(vector.data) + first, count, stride);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] = pack[i];
  };
  if (vector.data == nullptr) {
#pragma unroll
    for (float& value : values) value = absent;
  } else if (vector.dtype == DType::kFloat32) {
    read(float{});
  } else if (vector.dtype == DType::kBFloat16) {
    read(__nv_bfloat16{});
  } else {
    read(__half{});
  }
}

}  // namespace tileformer
