// A few elements of a vector whose type is a run-time branch.
#pragma once

#include "common/pack.cuh"

namespace tileformer {

// `absent` if there is no vector.
__device__ __forceinline__ float load_float(const AnyVector& vector, int64_t index,
                                            float absent = 0.f) {
  if (vector.data == nullptr) return absent;
  if (vector.dtype == DType::kFloat32) return static_cast<const float*>(vector.data)[index];
  const uint32_t bits = static_cast<const uint16_t*>(vector.data)[index];
  return vector.dtype == DType::kFloat16 ? unpack_pair<__half>(bits, false)
                                         : unpack_pair<__nv_bfloat16>(bits, false);
}

// Four neighbours, aligned to their size. They stay in their memory form until they are read, so
// that a thread can go on while they are on their way.
class AnyQuad {
 public:
  // Zeros if there is no vector, or they are not wanted.
  __device__ __forceinline__ void load(const AnyVector& vector, int64_t first,
                                       bool is_wanted = true) {
    words_[0] = words_[1] = {};
    is_wanted &= vector.data != nullptr;
    const bool is_wide = vector.dtype == DType::kFloat32;
    const auto* pairs = reinterpret_cast<const uint2*>(static_cast<const char*>(vector.data) +
                                                       first * (is_wide ? 4 : 2));
    if (is_wanted) words_[0] = pairs[0];
    if (is_wanted && is_wide) words_[1] = pairs[1];
  }

  __device__ __forceinline__ void read(DType dtype, float* values) const {
    const uint32_t words[] = {words_[0].x, words_[0].y, words_[1].x, words_[1].y};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = dtype == DType::kFloat32   ? __uint_as_float(words[i])
                  : dtype == DType::kFloat16 ? unpack_pair<__half>(words[i / 2], i % 2)
                                             : unpack_pair<__nv_bfloat16>(words[i / 2], i % 2);
    }
  }

 private:
  uint2 words_[2];
};

__device__ __forceinline__ void store_quad(void* vector, DType dtype, int64_t first,
                                           const float* values) {
  const auto pair = [&](int i) {
    return dtype == DType::kFloat16 ? pack_pair<__half>(values[i], values[i + 1])
                                    : pack_pair<__nv_bfloat16>(values[i], values[i + 1]);
  };
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float4*>(static_cast<float*>(vector) + first) = {values[0], values[1],
                                                                       values[2], values[3]};
  } else {
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(vector) + first) = {pair(0), pair(2)};
  }
}

}  // namespace tileformer
