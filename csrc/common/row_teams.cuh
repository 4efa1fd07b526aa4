// What the threads of a row team do together: see row_teams.h for the arrangement.
#pragma once

#include "common/dropout.h"
#include "common/math.cuh"
#include "common/pack.cuh"
#include "common/row_teams.h"

namespace tileformer {

inline dim3 block_shape(RowTeams shape) { return dim3(shape.team_size, shape.teams); }

// For a kernel that follows a GEMM or attention: the rows that they wrote last are still in L2, and
// the next GEMM starts on the rows that this kernel writes last.
template <int kRows>
__device__ __forceinline__ int64_t last_step(int64_t rows) {
  return (rows - 1) / (blockDim.y * kRows);
}

// For a kernel that has few registers left to read ahead into.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread's packs of a matrix. kWhole promises aligned rows made of whole packs.
template <int kRows, bool kWhole>
struct ThreadPacks : PackPlace<kRows> {
  __device__ __forceinline__ ThreadPacks(int64_t step, int64_t chunk, int64_t total_rows,
                                         int64_t width, bool interleaves = false)
      : PackPlace<kRows>(PackPlace<kRows>::of({int(blockDim.x), int(blockDim.y)}, threadIdx.y,
                                              threadIdx.x, step, chunk, total_rows, width,
                                              !kWhole && interleaves)) {}

  __device__ __forceinline__ bool has_column(int i) const {
    return kWhole ? this->columns > 0 : i < this->columns;
  }

  // Calls `body(packs)`, with that promise if `are_whole`. A branch in each load would make it wait
  // for the last.
  template <class Body>
  __device__ __forceinline__ void with_promise(bool are_whole, Body body) const {
    if (!kWhole && !are_whole) return body(*this);
    body(ThreadPacks<kRows, true>(*this));
  }

  __device__ __forceinline__ explicit ThreadPacks(const PackPlace<kRows>& place)
      : PackPlace<kRows>(place) {}

  // A null matrix reads as zeros.
  template <class T>
  __device__ __forceinline__ void load(Pack<T> (&packs)[kRows], const void* matrix,
                                       int64_t pitch) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      packs[r] =
          Pack<T>::template load<kWhole>(static_cast<const T*>(matrix) + this->offset(r, pitch),
                                         matrix ? this->count(r) : 0, this->stride);
    }
  }

  // These two do nothing for a null matrix.
  template <class T>
  __device__ __forceinline__ void prefetch(const void* matrix, int64_t pitch) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (matrix != nullptr && this->count(r) > 0)
        prefetch_to_l2(static_cast<const T*>(matrix) + this->offset(r, pitch));
    }
  }

  template <class T>
  __device__ __forceinline__ void store(int r, const Pack<T>& pack, void* matrix,
                                        int64_t pitch) const {
    if (matrix == nullptr) return;
    pack.template store<kWhole>(static_cast<T*>(matrix) + this->offset(r, pitch), this->count(r),
                                this->stride);
  }

  __device__ __forceinline__ void load_vector(float (&values)[kPackSize], const AnyVector& vector,
                                              float absent = 0.f) const {
    load_floats<kWhole>(values, vector, this->column, this->columns, absent, this->stride);
  }
};

// How many team-widths make up a row. kHeld promises one, which removes the loops over them.
template <bool kHeld>
__device__ __forceinline__ int chunk_count(int64_t width) {
  return kHeld ? 1 : ceil_div(width, blockDim.x * kPackSize);
}

// The dropout factors of a thread's packs. Each lane of a quad draws the word of one row in four,
// and the quad exchanges them; so whole warps must construct this together.
template <int kRows>
class PackDropout {
 public:
  __device__ __forceinline__ PackDropout(const Dropout& dropout, const PackPlace<kRows>& place)
      : scale_(dropout.scale) {
#pragma unroll
    for (uint32_t& bits : bits_) bits = dropout.active() ? 0U : ~0U;
    if (!dropout.active()) return;
    const int lane = threadIdx.x % kQuadSize;
    uint32_t words[kFours];
    dropout.keep_words(dropout.key(), words, [&](int four) {
      return WordPlace{place.first_row + four * kQuadSize + lane,
                       static_cast<uint32_t>(static_cast<uint64_t>(place.column) / kKeepWordBits)};
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint32_t row_word =
          __shfl_sync(kWholeWarp, words[r / kQuadSize], r % kQuadSize, kQuadSize);
      bits_[r / kQuadSize] |= (row_word >> lane * kPackSize & 0xff) << r % kQuadSize * kPackSize;
    }
  }

  __device__ __forceinline__ float factor(int r, int i) const {
    return bits_[r / kQuadSize] >> (r % kQuadSize * kPackSize + i) & 1 ? scale_ : 0.f;
  }

  // Row r + 4 becomes row r, for a loop that is not unrolled.
  __device__ __forceinline__ void move_up_four_rows() {
#pragma unroll
    for (int four = 1; four < kFours; ++four) bits_[four - 1] = bits_[four];
  }

 private:
  static constexpr int kFours = ceil_div(kRows, kQuadSize);
  uint32_t bits_[kFours];
  float scale_;
};

// Combines values over a team, in a fixed order, and gives every member the result. The whole
// block must call it together.
class TeamReducer {
 public:
  template <int kCount, class Combine>
  __device__ __forceinline__ void operator()(float (&values)[kCount], Combine combine) {
    static_assert(kCount <= kMostValues && (kCount & (kCount - 1)) == 0);
    if (blockDim.x < kWarpSize) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize / 2; distance *= 2) {
        if (distance >= blockDim.x) break;
#pragma unroll
        for (float& value : values)
          value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
      }
      return;
    }

    // Partners divide their values between them, until each lane has one left.
    const unsigned lane = threadIdx.x % kWarpSize, own = lane % kCount;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int left = kCount / distance;
      const bool is_upper = lane & distance;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        if (i > 0 && i >= left) break;
        const float low = values[i], high = values[left > 1 ? i + 1 : i];
        values[i / 2] = combine(is_upper ? high : low,
                                __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance));
      }
    }
    float total = values[0];
    if (const int warps = blockDim.x / kWarpSize; warps > 1) {
      float(*by_warp)[kMostValues] = next_buffer() + threadIdx.y * warps;
      if (lane == own) by_warp[threadIdx.x / kWarpSize][own] = total;
      __syncthreads();
      total = by_warp[0][own];
      for (int warp = 1; warp < warps; ++warp) total = combine(total, by_warp[warp][own]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = __shfl_sync(kWholeWarp, total, i);
  }

 private:
  static constexpr int kMostValues = 8;
  using WarpValues = float[kMostValues];

  // With two buffers in turn, one barrier a call is enough: nobody writes a buffer again before
  // everybody has passed the next call's barrier, and so has finished reading it.
  __device__ __forceinline__ WarpValues* next_buffer() {
    __shared__ __align__(16) WarpValues buffers[2][kLargestTeam / kWarpSize];
    turn_ ^= 1;
    return buffers[turn_];
  }

  int turn_ = 0;
};

// Adds up the teams' sums for this thread's columns, and stores them in `target`, one row of
// partial sums. The whole block must call it together.
template <int kRows, bool kWhole>
__device__ __forceinline__ void store_column_sums(float (&sums)[kPackSize],
                                                  const ThreadPacks<kRows, kWhole>& packs,
                                                  float* target) {
  if (blockDim.y > 1) {
    __shared__ float by_thread[kPackSize][kStackedBlockThreads];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      by_thread[i][threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
    }
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int team = 1; team < blockDim.y; ++team) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += by_thread[i][team * blockDim.x + threadIdx.x];
    }
  }
  Pack<float>(sums).store<kWhole>(target + packs.column, packs.columns, packs.stride);
}

}  // namespace tileformer
