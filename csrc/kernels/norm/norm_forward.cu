// The statistics take two passes over registers: a first mean, then the moments around it. The
// one-pass form E[z^2] - E[z]^2 would cancel when the mean is far from zero. A row that is wider
// than its team takes the first mean from its first chunk, which cannot lie many deviations out,
// and is read again for the result.
#include "common/dispatch.cuh"
#include "common/fp8.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/norm/norm.h"

namespace tileformer {
namespace {

template <int kRows, bool kHeld>
__device__ __forceinline__ void apply(const EarlierNorm& norm, Pack<float> (&rows)[kRows],
                                      const ThreadPacks<kRows, kHeld>& packs) {
  float weight[kPackSize], bias[kPackSize];
  packs.load_vector(weight, norm.weight, 1.f);
  packs.load_vector(bias, norm.bias);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const RowStatistics row =
        r < packs.rows ? norm.statistics[packs.first_row + r] : RowStatistics{};
    float y[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float n = (rows[r][i] - row.mean - row.mean_remainder) * row.inverse_deviation;
      y[i] = packs.has_column(i) ? fmaf(n, weight[i], bias[i]) : 0.f;
    }
    rows[r] = Pack<float>(y);
  }
}

// z is rounded to the stream's type first, so that the backward sees the very values normalised.
template <class Branch, class Stream, int kRows, bool kHeld>
__device__ __forceinline__ void load_z(Pack<Stream> (&z)[kRows], const NormForwardParams& p,
                                       const ThreadPacks<kRows, kHeld>& packs) {
  packs.load(z, p.stream, p.width);
  if (p.branch == nullptr) return;
  Pack<Branch> branch[kRows];
  packs.load(branch, p.branch, p.width);
  const PackDropout<kRows> dropout(p.dropout, packs);
  if constexpr (sizeof(Stream) > sizeof(Branch)) {
    if (p.stream_norm.statistics != nullptr) apply(p.stream_norm, z, packs);
  }
  float bias[kPackSize];
  packs.load_vector(bias, p.branch_bias);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float sum[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      sum[i] = z[r][i] + (branch[r][i] + bias[i]) * dropout.factor(r, i);
    }
    z[r] = Pack<Stream>(sum);
  }
}

template <class T, int kRows>
__device__ __forceinline__ void store_in_fp8(Pack<T> (&rows)[kRows], const NormForwardParams& p,
                                             const ThreadPacks<kRows, true>& packs,
                                             TeamReducer& reduce) {
  float largest[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) largest[r] = packs.columns > 0 ? largest_magnitude(rows[r]) : 0.f;
  reduce(largest, Max{});
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const Fp8Scale scale = Fp8Scale::for_largest(largest[r]);
    rows[r].keep_packed();
    Pack<Fp8>(rows[r], scale)
        .store_if(packs.count(r) > 0, p.y_in_fp8.values + packs.offset(r, p.width));
    if (packs.column == 0 && r < packs.rows)
      p.y_in_fp8.exponents[packs.first_row + r] = scale.exponent;
  }
}

}  // namespace

template <class Branch, class Stream, bool kHeld, bool kFp8 = false>
__global__ void __launch_bounds__(kLargestTeam, kHeld ? 2 : 1)
    layer_norm_forward(const NormForwardParams p, bool are_whole) {
  await_earlier_kernels();
  constexpr int kRows = rows_per_thread(sizeof(Stream));
  const int chunks = chunk_count<kHeld>(p.width);
  const float inverse_width = 1.f / p.width;
  const unsigned step = gridDim.x - 1 - blockIdx.x;  // see last_step
  const auto packs_of = [&](int chunk) {
    return ThreadPacks<kRows, kHeld>(step, chunk, p.rows, p.width, !are_whole && p.may_interleave);
  };
  TeamReducer reduce;
  Pack<Stream> z[kRows];
  Pack<Branch> operand[kRows];
  const auto load = [&](int chunk, void* copy) {
    packs_of(chunk).with_promise(are_whole, [&](const auto& packs) {
      load_z<Branch>(z, p, packs);
#pragma unroll
      for (int r = 0; r < kRows; ++r) packs.store(r, z[r], copy, p.width);
    });
  };

  float mean[kRows] = {};
  load(0, p.z);
  const bool centres = p.kind == NormKind::kLayer;
  if (centres) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) mean[r] += z[r][i];
    }
    reduce(mean, Sum{});
#pragma unroll
    for (float& value : mean) value *= chunks > 1 ? 1.f / (blockDim.x * kPackSize) : inverse_width;
  }

  float moments[2 * kRows] = {};  // per row: the sums of d and of d^2, where d = z - mean
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const auto packs = packs_of(chunk);
    if (chunk > 0) load(chunk, p.z);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (!packs.has_column(i)) break;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float distance = z[r][i] - mean[r];
        moments[2 * r] += distance;
        moments[2 * r + 1] += distance * distance;
      }
    }
  }
  reduce(moments, Sum{});
#pragma unroll
  for (Pack<Stream>& pack : z) pack.keep_packed();

  for (int chunk = chunks - 1; chunk >= 0; --chunk) {
    const auto packs = packs_of(chunk);
    if (chunk < chunks - 1) load(chunk, nullptr);
    float weight[kPackSize], bias[kPackSize];
    packs.with_promise(are_whole, [&](const auto& own) {
      own.load_vector(weight, p.weight, 1.f);
      own.load_vector(bias, p.bias);
    });
#pragma unroll
    for (float& value : weight) value += p.weight_offset;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float remainder = centres ? moments[2 * r] * inverse_width : 0.f;
      const float variance = moments[2 * r + 1] * inverse_width - remainder * remainder;
      const float inverse_deviation =
          p.kind == NormKind::kNone ? 1.f : rsqrtf((variance < 0.f ? 0.f : variance) + p.eps);
      if (p.statistics != nullptr && packs.column == 0 && r < packs.rows) {
        p.statistics[packs.first_row + r] = {mean[r], remainder, inverse_deviation, 0.f};
      }
      float y[kPackSize];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        y[i] = (z[r][i] - mean[r] - remainder) * inverse_deviation * weight[i] + bias[i];
      }
      packs.store(r, Pack<Stream>(y), p.y_as_stream, p.width);
      packs.store(r, operand[r] = Pack<Branch>(y), p.y_as_branch, p.width);
    }
  }
  if constexpr (kFp8) store_in_fp8(operand, p, packs_of(0), reduce);
}

bool norm_can_write_fp8(int64_t width) { return RowTeams::across(width).holds(width); }

void launch_norm_forward(const NormForwardParams& p, cudaStream_t stream) {
  if (p.rows == 0 || p.width == 0) return;
  const RowTeams shape = RowTeams::across(p.width);
  const bool are_whole = p.width % kPackSize == 0 &&
                         vector_aligned(p.stream, p.branch, p.branch_bias.data, p.weight.data,
                                        p.bias.data, p.z, p.y_as_stream, p.y_as_branch,
                                        p.stream_norm.weight.data, p.stream_norm.bias.data);
  const bool is_held = are_whole && shape.holds(p.width), writes_fp8 = p.y_in_fp8.values != nullptr;
  require(!writes_fp8 || (is_held && p.branch_dtype != DType::kFloat32),
          "this norm cannot write FP8");
  with_type_pair(p.branch_dtype, p.stream_dtype, [&]<class Branch, class Stream>(Branch, Stream) {
    const auto kernel = writes_fp8 ? layer_norm_forward<Branch, Stream, true, sizeof(Branch) == 2>
                        : is_held  ? layer_norm_forward<Branch, Stream, true>
                                   : layer_norm_forward<Branch, Stream, false>;
    launch_kernel(
        "layer_norm_forward", kernel,
        {grid_size(shape.steps(p.rows, rows_per_thread(sizeof(Stream)))), block_shape(shape)},
        stream, p, are_whole);
  });
}

}  // namespace tileformer
