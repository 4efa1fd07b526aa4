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

  __device__ __forceinline__ BlockPlace(unsigned heads, unsigned tiles)
      : batch(blockIdx.x / tiles / heads),
        head(blockIdx.x / tiles % heads),
        tile(blockIdx.x % tiles) {}
};

// One sequence's queries, or its keys.
class Sequence {
 public:
  __device__ __forceinline__ Sequence(const SequenceAxis& axis, int batch)
      : batch_(axis.starts ? 0 : batch),
        start_(axis.starts ? axis.starts[batch] : 0),
        length_(axis.starts ? axis.starts[batch + 1] - start_ : axis.length) {}

  __device__ __forceinline__ int length() const { return length_; }

  // [length, columns]
  template <class T>
  __device__ __forceinline__ GlobalMatrix<T> matrix(const HeadTensor& tensor, int head,
                                                    int columns) const {
    const int64_t first =
        batch_ * tensor.batch_stride + head * tensor.head_stride + start_ * tensor.row_stride;
    return {static_cast<T*>(tensor.data) + first, tensor.row_stride, length_, columns};
  }

 private:
  int batch_;
  int start_;
  int length_;
};

// The index of a head's first query in [batch, heads, queries], for statistics and dropout.
__device__ __forceinline__ int64_t first_score_row(const AttentionParams& p, int batch, int head) {
  return (int64_t{batch} * p.heads + head) * p.queries.length;
}

// A half-open range of queries or keys.
struct Span {
  int begin;
  int end;
};

}  // namespace tileformer
