// A lane holds eight elements of a row, which are one word of codes. Each step rounds as the same
// step in _kv_format.py does, so that both write the same bytes.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/decode/append.h"

namespace tileformer::decode {
namespace {

constexpr int kThreads = 256;
constexpr float kLargestHalf = 65504;
constexpr uint32_t kNanHeader = 0x7e007e00;

using Elements = float[kPackSize];

// The lanes of a warp that hold one row.
struct RowLanes {
  int count;
  int own;
  unsigned mask;

  __device__ explicit RowLanes(int head_size)
      : count(head_size / kPackSize),
        own(threadIdx.x & (count - 1)),
        mask(kWholeWarp >> (kWarpSize - count) << (threadIdx.x % kWarpSize - own)) {}

  __device__ float partner(float value, int distance) const {
    return __shfl_xor_sync(mask, value, distance);
  }
};

__device__ void rotate(Elements& x, const RowLanes& lanes) {
#pragma unroll
  for (int distance = 1; distance < kPackSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (i & distance) continue;
      const float first = x[i], second = x[i + distance];
      x[i] = first + second, x[i + distance] = first - second;
    }
  }
  for (int distance = 1; distance < lanes.count; distance *= 2) {
#pragma unroll
    for (float& own : x) own = lanes.partner(own, distance) + (lanes.own & distance ? -own : own);
  }
  const float norm = __fsqrt_rn(1.f / (lanes.count * kPackSize));
#pragma unroll
  for (float& own : x) own = __fmul_rn(own, norm);
}

// The offset rounds down and the scale up, so that the codes span the whole group.
__device__ void quantize(char* row, const Elements& x, int groups, const RowLanes& lanes) {
  float low = INFINITY, high = -INFINITY;
#pragma unroll
  for (const float value : x) {
    low = fminf(low, value);
    high = fmaxf(high, fabsf(value) <= kLargestHalf ? value : INFINITY);
  }
  const int group_lanes = lanes.count / groups;
  for (int distance = 1; distance < group_lanes; distance *= 2) {
    low = fminf(low, lanes.partner(low, distance));
    high = fmaxf(high, lanes.partner(high, distance));
  }
  const bool fits = high <= kLargestHalf;
  const __half offset = __float2half_rd(__fadd_rn(low, 0.f));  // never minus zero
  const float floor = __half2float(offset);
  const __half scale = __float2half_ru(fabsf(high - floor) / kLargestCode);
  const float step = __half2float(scale);

  uint32_t codes = 0;
  if (fits && step > 0) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      codes |= min(__float2uint_rn((x[i] - floor) / step), kLargestCode) << (4 * i);
    }
  }
  auto* words = reinterpret_cast<uint32_t*>(row);
  words[groups + lanes.own] = codes;
  if (lanes.own % group_lanes == 0) {
    const uint32_t header = __half_as_ushort(scale) | uint32_t{__half_as_ushort(offset)} << 16;
    words[lanes.own / group_lanes] = fits ? header : kNanHeader;
  }
}

__device__ void store_halves(char* row, const Elements& x, DType dtype, const RowLanes& lanes) {
  const auto store = [&]<class T>(T) {
    Pack<T>(x).template store<true>(reinterpret_cast<T*>(row) + lanes.own * kPackSize, kPackSize);
  };
  dtype == DType::kFloat16 ? store(__half{}) : store(__nv_bfloat16{});
}

// `place` is where the cache takes the token, if it does.
__device__ void transfer_row(const AppendParams& params, int64_t sequence, int64_t token,
                             int64_t head, int64_t place, bool cached, bool fits) {
  const int size = params.format.head_size;
  const RowLanes lanes(size);
  const bool is_key = head < params.keys.heads;
  const bool is_query = head >= params.keys.heads + params.values.heads;
  head -= is_key ? 0 : params.keys.heads + (is_query ? params.values.heads : 0);
  const RowTransfer& rows = is_key ? params.keys : is_query ? params.queries : params.values;

  Elements x;
  const int first = lanes.own * kPackSize;
  load_floats<true>(x, {rows.source.at(sequence, token, head), params.source_dtype}, first,
                    kPackSize);
  if (is_key && params.centres != nullptr) {
    const auto centre = Pack<float>::load<true>(
        params.centres + (sequence * rows.heads + head) * size + first, kPackSize);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[i] -= centre[i];
  }
  if (params.rotate && (is_key || is_query)) rotate(x, lanes);
#pragma unroll
  for (float& value : x) value = fits ? value : NAN;

  if (!is_query && !cached) return;
  char* target = rows.target.at(sequence, is_query ? token : place, head);
  if (is_query || params.format.groups == 0) {
    store_halves(target, x, params.target_dtype, lanes);
  } else {
    quantize(target, x, params.format.groups, lanes);
  }
}

}  // namespace

__global__ void __launch_bounds__(kThreads)
    append_kv(const __grid_constant__ AppendParams params, unsigned sequence_blocks) {
  const unsigned sequence = blockIdx.x / sequence_blocks;
  const int64_t thread = int64_t{blockIdx.x % sequence_blocks} * kThreads + threadIdx.x;
  const int64_t row = thread / (params.format.head_size / kPackSize);
  const int64_t heads = params.keys.heads + params.values.heads + params.queries.heads;
  const int64_t token = row / heads;

  await_earlier_kernels();
  const int64_t length = params.lengths != nullptr ? params.lengths[sequence] : 0;
  const int64_t count = params.counts != nullptr ? params.counts[sequence] : params.tokens;
  const bool fits = length >= 0 && length + count <= params.capacity;
  const int64_t rank = token - (params.tokens - count);
  if (token < params.tokens) {
    transfer_row(params, sequence, token, row % heads, length + rank, fits && rank >= 0, fits);
  }

  // The sequence's last block to get here knows that all have read the old length.
  if (params.lengths == nullptr) return;
  __syncthreads();
  if (threadIdx.x != 0 || !fits) return;
  const unsigned last = sequence_blocks - 1;
  if (last == 0 || atomicInc(params.arrivals + sequence, last) == last) {
    params.lengths[sequence] = static_cast<int>(length + count);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_kv(const DequantizeParams params) {
  const auto [size, groups] = params.format;
  const RowLanes lanes(size);
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = thread / lanes.count;
  if (row >= params.rows) return;
  await_earlier_kernels();
  const auto* words = static_cast<const uint32_t*>(params.source) + row * (groups + lanes.count);
  const uint32_t header = words[lanes.own * groups / lanes.count],
                 codes = words[groups + lanes.own];
  Elements x;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    x[i] = fmaf(codes >> (4 * i) & kLargestCode, unpack_pair<__half>(header, false),
                unpack_pair<__half>(header, true));
    // The scale was rounded up, which can carry the top code just past float16's range.
    if (std::is_same_v<T, __half> && x[i] > kLargestHalf) x[i] = kLargestHalf;
  }
  Pack<T>(x).template store<true>(static_cast<T*>(params.target) + thread * kPackSize, kPackSize);
}

void launch_append(const AppendParams& params, cudaStream_t stream) {
  const int64_t rows =
      params.tokens * (params.keys.heads + params.values.heads + params.queries.heads);
  const int64_t blocks = ceil_div(rows * params.format.head_size / kPackSize, kThreads);
  launch_kernel("append_kv", append_kv, {grid_size(params.batch * blocks), kThreads}, stream,
                params, grid_size(blocks));
}

void launch_dequantize(const DequantizeParams& params, cudaStream_t stream) {
  const int64_t blocks = ceil_div(params.rows * params.format.head_size / kPackSize, kThreads);
  with_type(params.dtype, [&]<class T>(T) {
    launch_kernel("dequantize_kv", dequantize_kv<T>, {grid_size(blocks), kThreads}, stream, params);
  });
}

}  // namespace tileformer::decode
