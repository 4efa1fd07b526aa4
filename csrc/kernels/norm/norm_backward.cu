// With n = the normalised z and g = grad_y * weight:
//
//   grad_z = (g - mean(g) - n * mean(g * n)) * inverse_deviation + grad_skip
//
// An RMS norm has no mean(g). The blocks stay resident and stride over the rows. Each sums the
// three vector gradients of its own rows in registers and writes them once, so there are no atomics
// and the order is fixed.
#include <algorithm>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/norm/norm.h"

namespace tileformer {
namespace {

struct VectorGradients {
  float weight[kPackSize] = {};
  float bias[kPackSize] = {};
  float branch_bias[kPackSize] = {};

  // A row that is wider than its team has registers for one chunk's sums at a time.
  template <int kRows, bool kWhole>
  __device__ __forceinline__ void resume(const NormBackwardParams& p,
                                         const ThreadPacks<kRows, kWhole>& packs) {
    for_each(p, [&](float(&sums)[kPackSize], float* partials) {
      const auto earlier =
          Pack<float>::load<kWhole>(partials + packs.column, packs.columns, packs.stride);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] = earlier[i];
    });
  }

  template <class Packs>
  __device__ __forceinline__ void flush(const NormBackwardParams& p, const Packs& packs) {
    for_each(p, [&](float(&sums)[kPackSize], float* partials) {
      store_column_sums(sums, packs, partials);
    });
    *this = {};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(const NormBackwardParams& p, Visit visit) {
    const int64_t own = blockIdx.x * p.width;
    if (p.weight_partials != nullptr) visit(weight, p.weight_partials + own);
    if (p.bias_partials != nullptr) visit(bias, p.bias_partials + own);
    if (p.branch_bias_partials != nullptr) visit(branch_bias, p.branch_bias_partials + own);
  }
};

template <class T, int kRows, class Packs>
__device__ __forceinline__ void add(Pack<float> (&rows)[kRows], const void* matrix,
                                    const Packs& packs, int64_t width) {
  Pack<T> terms[kRows];
  packs.load(terms, matrix, width);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float sums[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] = rows[r][i] + terms[r][i];
    rows[r] = Pack<float>(sums);
  }
}

}  // namespace

// kBareRms promises no mean, no bias and no branch, which leaves registers for more rows.
template <class Branch, class Stream, class GradY, bool kHeld, bool kMayWriteY,
          bool kBareRms = false>
__global__ void __launch_bounds__(kLargestTeam, 1)
    layer_norm_backward(const NormBackwardParams p, bool are_whole) {
  await_earlier_kernels();
  constexpr int kRows = kBareRms || !kHeld ? rows_per_thread(sizeof(Stream)) : 2;
  const auto packs_of = [&](int64_t step, int chunk) {
    return ThreadPacks<kRows, kHeld>(step, chunk, p.rows, p.width, !are_whole && p.may_interleave);
  };
  const int chunks = chunk_count<kHeld>(p.width);
  const float inverse_width = 1.f / p.width;
  TeamReducer reduce;
  VectorGradients gradients;
  float weight[kPackSize];
  const auto load_weight = [&](const auto& packs) {
    packs.load_vector(weight, p.weight, 1.f);
#pragma unroll
    for (float& value : weight) value += p.weight_offset;
  };
  load_weight(packs_of(0, 0));

  const int64_t first_step = last_step<kRows>(p.rows) - blockIdx.x;
  for (int64_t step = first_step; step >= 0; step -= gridDim.x) {
    Pack<Stream> z[kRows];
    Pack<GradY> grad_y[kRows];
    RowStatistics statistics[kRows];
    const auto load = [&](const auto& packs) {
      packs.load(z, p.z, p.width);
      packs.load(grad_y, p.grad_y, p.width);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        statistics[r] = r < packs.rows ? p.statistics[packs.first_row + r] : RowStatistics{};
      }
      if (chunks > 1) load_weight(packs);
      if constexpr (sizeof(GradY) > sizeof(Branch)) {
        if (p.grad_y_as_branch != nullptr) add<Branch>(grad_y, p.grad_y_as_branch, packs, p.width);
      }
    };
    const auto normalised = [&](int r, int i) {
      const RowStatistics& row = statistics[r];
      if constexpr (kBareRms) return z[r][i] * row.inverse_deviation;
      return (z[r][i] - row.mean - row.mean_remainder) * row.inverse_deviation;
    };

    float sums[2 * kRows] = {};  // per row: of g and of g * n
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const auto packs = packs_of(step, chunk);
      packs.with_promise(are_whole, load);
      if (kMayWriteY && p.y_as_branch != nullptr) {
        float bias[kPackSize];
        packs.load_vector(bias, p.bias);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          float y[kPackSize];
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) y[i] = fmaf(normalised(r, i), weight[i], bias[i]);
          packs.store(r, Pack<Branch>(y), p.y_as_branch, p.width);
          z[r].keep_packed();
        }
      }
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (!packs.has_column(i)) break;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const float g = grad_y[r][i] * weight[i];
          if constexpr (!kBareRms) sums[2 * r] += g;
          sums[2 * r + 1] += g * normalised(r, i);
        }
      }
    }
    // A block's phases follow one another, so the next rows are asked for before this reduction.
    if (kHeld && kRows == 2 && step >= gridDim.x) {
      const auto next = packs_of(step - gridDim.x, 0);
      next.template prefetch<Stream>(p.z, p.width);
      next.template prefetch<GradY>(p.grad_y, p.width);
      next.template prefetch<Stream>(p.grad_skip, p.width);
      next.template prefetch<Branch>(p.grad_y_as_branch, p.width);
    }
    Pack<Stream> grad_skip[kRows];
    if (chunks == 1) packs_of(step, 0).load(grad_skip, p.grad_skip, p.width);
    reduce(sums, Sum{});
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      z[r].keep_packed(), grad_y[r].keep_packed();
      if (p.kind != NormKind::kLayer) sums[2 * r] = 0.f;
      if (p.kind == NormKind::kNone) sums[2 * r + 1] = 0.f;
    }

    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const auto packs = packs_of(step, chunk);
      if (chunks > 1) {
        packs.with_promise(are_whole, [&](const auto& own) {
          if (chunk < chunks - 1) load(own);
          own.load(grad_skip, p.grad_skip, p.width);
          if (step != first_step) gradients.resume(p, own);
        });
      }
      const PackDropout<kRows> dropout(kBareRms ? Dropout{} : p.dropout, packs);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float grad[kPackSize];
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {
          const float n = normalised(r, i);
          const float projected = (sums[2 * r] + n * sums[2 * r + 1]) * inverse_width;
          // Rounded as in the sums, so that a row of one element gets exactly no gradient.
          const float g = __fmul_rn(grad_y[r][i], weight[i]);
          grad[i] = (g - projected) * statistics[r].inverse_deviation + grad_skip[r][i];
          gradients.weight[i] += grad_y[r][i] * n;
          if constexpr (!kBareRms) gradients.bias[i] += grad_y[r][i];
        }
        packs.store(r, Pack<Stream>(grad), p.grad_z, p.width);
        if (!kBareRms && (p.grad_branch != nullptr || p.branch_bias_partials != nullptr)) {
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            grad[i] *= dropout.factor(r, i);
            gradients.branch_bias[i] += grad[i];
          }
          packs.store(r, Pack<Branch>(grad), p.grad_branch, p.width);
        }
      }
      if (chunks > 1) gradients.flush(p, packs);
    }
  }
  if (chunks == 1) gradients.flush(p, packs_of(0, 0));
}

// As many blocks as are resident at 128 registers a thread, and none without a row of its own.
int64_t norm_partial_rows(int64_t rows, int64_t width, int multiprocessors) {
  const RowTeams shape = RowTeams::across(width);
  const int resident = multiprocessors * (kLargestTeam / shape.threads());
  return std::min<int64_t>(shape.steps(rows, rows_per_thread(sizeof(__half))), resident);
}

void launch_norm_backward(const NormBackwardParams& p, cudaStream_t stream) {
  if (p.rows == 0 || p.width == 0) return;
  const RowTeams shape = RowTeams::across(p.width);
  const unsigned blocks = grid_size(p.partial_rows);
  const bool are_whole =
      p.width % kPackSize == 0 &&
      vector_aligned(p.grad_y, p.grad_y_as_branch, p.grad_skip, p.z, p.weight.data, p.grad_z,
                     p.grad_branch, p.y_as_branch, p.bias.data, p.weight_partials, p.bias_partials,
                     p.branch_bias_partials);
  const bool is_bare_rms = p.kind == NormKind::kRms && p.bias_partials == nullptr &&
                           p.grad_branch == nullptr && p.branch_bias_partials == nullptr;
  with_type_pair(p.branch_dtype, p.stream_dtype, [&](auto branch, auto residual) {
    using Branch = decltype(branch);
    using Stream = decltype(residual);
    with_flag(are_whole && shape.holds(p.width), [&](auto is_held) {
      with_flag(p.y_as_branch != nullptr, [&](auto writes_y) {
        constexpr bool kHeld = decltype(is_held)::value;
        constexpr bool kMayWriteY = writes_y() || !kHeld;  // it costs a few spilled registers
        auto kernel = p.grad_y_dtype == p.branch_dtype
                          ? layer_norm_backward<Branch, Stream, Branch, kHeld, kMayWriteY>
                          : layer_norm_backward<Branch, Stream, Stream, kHeld, kMayWriteY>;
        if constexpr (kHeld && sizeof(Stream) == 2) {
          if (is_bare_rms)
            kernel = layer_norm_backward<Branch, Stream, Stream, true, kMayWriteY, true>;
        }
        launch_kernel("layer_norm_backward", kernel, {blocks, block_shape(shape)}, stream, p,
                      are_whole);
      });
    });
  });
}

}  // namespace tileformer
