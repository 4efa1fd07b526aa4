// Which part of the problem a block works on, and where that part lies in memory.
#pragma once

#include "common/tile_copy.cuh"
#include "kernels/attention/attention.h"

namespace tileformer {

// Blocks are numbered [batch, head, tile], so that those that read the same head run together.
struct BlockPlace {
  int batch;
  int head;
  int tile;

  // Uneven tiles get cheaper as their number grows. The last heads then go tile by tile, so that
  // no dear one starts near the end.
  __device__ __forceinline__ BlockPlace(unsigned heads, unsigned tiles, bool is_uneven = false) {
    constexpr unsigned kLastBlocks = 512;
    unsigned of_all = blockIdx.x / tiles;
    tile = blockIdx.x % tiles;
    if (is_uneven) {
      const unsigned all = gridDim.x / tiles, last = min(all, ceil_div(kLastBlocks, tiles));
      if (of_all >= all - last) {
        const unsigned within = blockIdx.x - (all - last) * tiles;
        of_all = all - last + within % last, tile = within / last;
      }
    }
    batch = of_all / heads, head = of_all % heads;
  }
};

// One sequence's queries, or its keys.
class Sequence {
 public:
  __device__ __forceinline__ Sequence(const SequenceAxis& axis, int batch)
      : batch_(batch), start_(0), length_(axis.length) {
    if (axis.starts)
      batch_ = 0, start_ = axis.starts[batch], length_ = axis.starts[batch + 1] - start_;
  }

  __device__ __forceinline__ int length() const { return length_; }

  // [length, columns]
  template <class T>
  __device__ __forceinline__ GlobalMatrix<T> matrix(const HeadTensor& tensor, int head,
                                                    int columns) const {
    // Unsigned indices save the multiplications by their signs.
    const int64_t first = unsigned(batch_) * tensor.batch_stride +
                          unsigned(head) * tensor.head_stride +
                          unsigned(start_) * tensor.row_stride;
    return {static_cast<T*>(tensor.data) + first, tensor.row_stride, length_, columns};
  }

 private:
  int batch_;
  int start_;
  int length_;
};

// The index of a head's first query in [batch, heads, queries.length], for dropout.
__device__ __forceinline__ int64_t first_score_row(const AttentionParams& p, int batch, int head) {
  return (int64_t{batch} * p.heads + head) * p.queries.length;
}

// Its index among the statistics. Each sequence has [heads, its own length] of them.
__device__ __forceinline__ int64_t first_statistic(const SequenceAxis& queries, int heads,
                                                   int batch, int head) {
  const int64_t start = queries.starts ? queries.starts[batch] : int64_t{batch} * queries.length;
  return start * heads + int64_t{head} * Sequence(queries, batch).length();
}

__device__ __forceinline__ int64_t first_statistic(const AttentionParams& p, int batch, int head) {
  return first_statistic(p.queries, p.heads, batch, head);
}

// A head's first among all tiles of kTile queries. A packed sequence leaves at most one unused.
template <int kTile>
__device__ __forceinline__ int first_query_tile(const AttentionParams& p, int batch, int head) {
  if (p.queries.starts == nullptr)
    return (batch * p.heads + head) * ceil_div(p.queries.length, kTile);
  return (p.queries.starts[batch] / kTile + batch) * p.heads +
         head * ceil_div(Sequence(p.queries, batch).length(), kTile);
}

// One split's part of `keys`, in whole steps. It starts on a word of dropout bits, or half of one.
template <int kStep>
__device__ __forceinline__ Span keys_of_split(Span keys, int split, int splits) {
  const int begin = keys.begin / kKeepWordBits * kKeepWordBits;
  if (__builtin_expect(splits == 1, true)) return {begin, keys.end};
  const int each = ceil_div(ceil_div(max(keys.end - begin, 0), kStep), splits) * kStep;
  return {begin + split * each, min(begin + (split + 1) * each, keys.end)};
}

}  // namespace tileformer
