// Ranks each sequence's real tokens, and moves whole tokens by their ranks, as raw bytes.
#include <algorithm>
#include <bit>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/score_mask.cuh"
#include "kernels/packing/packing.h"

namespace tileformer {
namespace {

constexpr int kThreads = 256;
constexpr int kPiecesAtOnce = 4;  // that a thread has in flight

__device__ __forceinline__ float bias_of(const ScoreMask& mask, int64_t batch, int64_t position) {
  float bias;
  with_mask_reader(mask, [&](auto bias_at) {
    bias = bias_at(batch * mask.batch_stride + position * mask.key_stride);
  });
  return bias;
}

__device__ __forceinline__ int rank_of(const MoveParams& p, int64_t batch, int64_t position) {
  if (p.ranks != nullptr) return p.ranks[batch * p.length + position];
  return position < p.first_rows[batch + 1] - p.first_rows[batch] ? position : -1;
}

}  // namespace

// A warp walks along one sequence.
__global__ void __launch_bounds__(kThreads) rank_tokens(const RankParams p) {
  await_earlier_kernels();
  const int64_t batch = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (batch >= p.batch) return;
  int count = 0;
  bool biased = false, moved = false;
#pragma unroll 4
  for (int first = 0; first < p.length; first += kWarpSize) {
    const int position = first + threadIdx.x;
    const float bias = position < p.length ? bias_of(p.padding, batch, position) : -INFINITY;
    const bool real = bias != -INFINITY;
    const unsigned reals = __ballot_sync(kWholeWarp, real);
    const int rank = count + __popc(reals & ((1U << threadIdx.x) - 1));
    if (position < p.length) p.ranks[batch * p.length + position] = real ? rank : -1;
    biased |= real && bias != 0.f;
    moved |= real && rank != position;
    count += __popc(reals);
  }
  biased = __any_sync(kWholeWarp, biased), moved = __any_sync(kWholeWarp, moved);
  if (threadIdx.x == 0) p.census[batch] = {count, biased, moved};
}

// A row of the block moves one token, in pieces.
template <class Piece, bool kUnpack>
__global__ void __launch_bounds__(kThreads) move_tokens(const MoveParams p) {
  await_earlier_kernels();
  const int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (token >= p.batch * p.length) return;
  const int64_t batch = token / p.length, position = token - batch * p.length;
  const int rank = rank_of(p, batch, position);
  if (!kUnpack && p.padding.data != nullptr && threadIdx.x == 0) {
    const float bias = bias_of(p.padding, batch, position);
    const bool as_ranked = rank < 0   ? bias == -INFINITY
                           : p.biased ? bias != -INFINITY
                                      : bias == 0.f;
    if (!as_ranked) p.stale[batch] = 1;
  }
  if (!kUnpack && rank < 0) return;
  const bool stale = kUnpack && p.stale != nullptr && p.stale[batch] != 0;
  Piece filler;
  memset(&filler, stale ? 0xff : 0, sizeof(filler));  // all ones are NaN in every type

  const int64_t count = p.token_bytes / sizeof(Piece);
  Piece* const padded =
      static_cast<Piece*>(p.padded) + (p.batch_first ? token : position * p.batch + batch) * count;
  Piece* const packed = static_cast<Piece*>(p.packed) + (p.first_rows[batch] + rank) * count;
  const Piece* const source = kUnpack ? packed : padded;
  Piece* const target = kUnpack ? padded : packed;
  for (int64_t first = threadIdx.x; first < count; first += kPiecesAtOnce * blockDim.x) {
    Piece pieces[kPiecesAtOnce];
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      const int64_t at = first + i * blockDim.x;
      pieces[i] = at < count && rank >= 0 && !stale ? source[at] : filler;
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce; ++i) {
      if (first + i * blockDim.x < count) target[first + i * blockDim.x] = pieces[i];
    }
  }
}

namespace {

template <bool kUnpack>
void launch_move(const MoveParams& p, cudaStream_t stream) {
  with_flag(p.token_bytes % kVectorBytes == 0, [&](auto whole_vectors) {
    using Piece = std::conditional_t<whole_vectors(), uint4, uint16_t>;
    const uint64_t wanted = ceil_div(p.token_bytes / sizeof(Piece), kPiecesAtOnce);
    const int across = std::clamp<uint64_t>(std::bit_ceil(wanted), 4, kThreads);
    const int tokens = kThreads / across;
    launch_kernel("move_tokens", move_tokens<Piece, kUnpack>,
                  {grid_size(ceil_div(p.batch * p.length, tokens)), dim3(across, tokens)}, stream,
                  p);
  });
}

}  // namespace

void launch_rank_tokens(const RankParams& p, cudaStream_t stream) {
  constexpr int kWarps = kThreads / kWarpSize;
  launch_kernel("rank_tokens", rank_tokens,
                {grid_size(ceil_div(p.batch, kWarps)), dim3(kWarpSize, kWarps)}, stream, p);
}

void launch_pack(const MoveParams& p, cudaStream_t stream) { launch_move<false>(p, stream); }

void launch_unpack(const MoveParams& p, cudaStream_t stream) { launch_move<true>(p, stream); }

}  // namespace tileformer
