// Asynchronous copies of one head's keys or values, a tile at a time. They go through L1, which
// joins the requests for a sector that two rows share: without that, interleaved INT4 heads took a
// tenth longer.
#pragma once

#include "common/warp.cuh"
#include "kernels/decode/tiles.h"

namespace tileformer::decode {

// A warp's place in its team, whose members take turns at the steps of a copy.
struct Member {
  int index;
  int count;  // a power of two

  __device__ __forceinline__ bool takes(int step) const { return (step & (count - 1)) == index; }
};

template <class Tile>
class TileStream {
 public:
  __device__ __forceinline__ TileStream(const Rows& rows, int sequence, int head, Member member)
      : member_(member), stride_(static_cast<int>(rows.token_stride)) {
    const char* first = rows.at(sequence, 0, head);
    skew_ = static_cast<int>(reinterpret_cast<uintptr_t>(first) % kVectorBytes);
    base_ = first - skew_;
#pragma unroll
    for (int step = 0; step < Tile::kCopySteps; ++step) {
      sources_[step] = chunk(step).wanted && member.takes(step) ? chunk(step).source : kUnwanted;
    }
  }

  __device__ __forceinline__ int skew() const { return skew_; }
  __device__ __forceinline__ int stride() const { return stride_; }

  // `tile` is an address in shared memory. The sequence has `tokens_left` from `first_row` on, and
  // the first `unseen` of them lie before every query's window.
  __device__ __forceinline__ void start(uint32_t tile, int first_row, int unseen,
                                        int tokens_left) const {
    const char* rows = base_ + int64_t{first_row} * stride_;
    asm("" : "+l"(rows));  // or the sum is worked out again for every chunk
    if (unseen > 0 || tokens_left <= Tile::kTokens)
      return start_part(tile, rows, max(unseen, 0), min(tokens_left, Tile::kTokens + 1));
#pragma unroll
    for (int step = 0; step < Tile::kCopySteps; ++step) {
      const uint32_t target = tile + chunk(step).target;
      asm volatile(
          "{ .reg .pred wanted; setp.ne.b32 wanted, %2, %3;\n"
          "@wanted cp.async.ca.shared.global.L2::256B [%0], [%1], 16; }" ::"r"(target),
          "l"(rows + sources_[step]), "r"(sources_[step]), "n"(kUnwanted));
    }
  }

 private:
  static constexpr uint32_t kUnwanted = ~0U;

  __device__ __forceinline__ ChunkCopy chunk(int step) const {
    return Tile::chunk(lane_index(), step, skew_, stride_);
  }

  // Writes zeros, and reads nothing, unless `inside`.
  template <int kBytes>
  __device__ __forceinline__ void copy(uint32_t target, const char* source, bool inside) const {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target),
                 "l"(inside ? source : base_), "n"(kBytes), "r"(inside ? kBytes : 0));
  }

  // Reads nothing past the end of the sequence's last row, which may be the end of the tensor. Nor
  // before `first`, where a weight of zero would not stop NaN.
  __device__ __forceinline__ void start_part(uint32_t tile, const char* rows, int first,
                                             int tokens) const {
    const int begin = first > 0 ? skew_ + first * stride_ : 0;
    const int end = end_of_rows<Tile>(tokens, skew_, stride_);
#pragma unroll 1
    for (int step = member_.index; step < Tile::kCopySteps; step += member_.count) {
      const auto [source, target, wanted] = chunk(step);
      if (!wanted) continue;
      const int bytes = bytes_before(end, source);
      const int skipped = bytes_before(begin, source);
      if ((bytes | skipped) % kVectorBytes == 0) {
        copy<kVectorBytes>(tile + target, rows + source, bytes > skipped);
        continue;
      }
#pragma unroll 1
      for (int at = 0; at < kVectorBytes; at += kHeaderBytes) {
        copy<kHeaderBytes>(tile + target + at, rows + source + at, at >= skipped && at < bytes);
      }
    }
  }

  Member member_;
  const char* base_;
  int stride_;
  int skew_;
  uint32_t sources_[Tile::kCopySteps];
};

}  // namespace tileformer::decode
