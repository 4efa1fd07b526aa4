// A thread takes one vector of a padded row, and the strided elements that it holds.
#include "common/integer.h"
#include "common/launch.cuh"
#include "kernels/transform/head_padding.h"

namespace tileformer {
namespace {

constexpr int kThreads = 256;
constexpr int kElements = kVectorBytes / sizeof(uint16_t);

struct alignas(kVectorBytes) Vector {
  uint16_t elements[kElements];
};

TILEFORMER_HOST_DEVICE int64_t vector_count(const HeadPaddingParams& p) {
  return p.batch * p.heads * p.length * (p.padded_size / kElements);
}

}  // namespace

template <bool kPad>
__global__ void __launch_bounds__(kThreads) copy_heads(const HeadPaddingParams p) {
  await_earlier_kernels();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= vector_count(p)) return;
  const int vectors_a_row = p.padded_size / kElements;
  const int64_t row = index / vectors_a_row, head = row / p.length;
  const int first = (index - row * vectors_a_row) * kElements;
  uint16_t* const strided = static_cast<uint16_t*>(p.strided) + head / p.heads * p.batch_stride +
                            head % p.heads * p.head_stride + row % p.length * p.row_stride + first;
  Vector* const padded = static_cast<Vector*>(p.padded) + index;

  Vector vector = kPad ? Vector{} : *padded;
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    if (first + i >= p.size) break;
    kPad ? vector.elements[i] = strided[i] : strided[i] = vector.elements[i];
  }
  if (kPad) *padded = vector;
}

void launch_pad_heads(const HeadPaddingParams& p, cudaStream_t stream) {
  launch_kernel("copy_heads", copy_heads<true>,
                {grid_size(ceil_div(vector_count(p), kThreads)), kThreads}, stream, p);
}

void launch_unpad_heads(const HeadPaddingParams& p, cudaStream_t stream) {
  launch_kernel("copy_heads", copy_heads<false>,
                {grid_size(ceil_div(vector_count(p), kThreads)), kThreads}, stream, p);
}

}  // namespace tileformer
