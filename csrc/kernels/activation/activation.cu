// Nothing is summed along a row here, so a team is at most a warp, and a row's chunks go to
// neighbouring blocks. The backward's blocks stride over the rows and keep the bias gradient of
// their columns in registers.
#include <algorithm>

#include "common/activation.cuh"
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/activation/activation.h"

namespace tileformer {

// The two for whole, aligned packs are built apart, so that neither pays for the other's registers.
enum class PointwiseForm : uint8_t { kWholeActivated, kWholeScaled, kAny };

namespace {

constexpr int kBackwardBlocksPerMultiprocessor = 3;

RowTeams teams_for(int64_t width) { return RowTeams::across(width, kWarpSize); }

// Each row's drop path.
template <int kRows>
__device__ __forceinline__ void load_path_factors(float (&factors)[kRows], const BranchScales& s,
                                                  int64_t first_row) {
#pragma unroll
  for (float& factor : factors) factor = 1.f;
  if (!s.drop_path.active()) return;
  int64_t run = first_row / s.rows_in_a_run, place = first_row - run * s.rows_in_a_run;
  run %= s.sequences;
#pragma unroll
  for (int r = 0; r < kRows; ++r, ++place) {
    const bool starts_run = place == s.rows_in_a_run;
    if (starts_run) place = 0, run = run + 1 == s.sequences ? 0 : run + 1;
    factors[r] = r > 0 && !starts_run ? factors[r == 0 ? 0 : r - 1]
                 : s.drop_path.keep_word(s.drop_path.key(), run, 0) & 1 ? s.drop_path.scale
                                                                        : 0.f;
  }
}

template <class X, PointwiseForm kForm, class Body>
__device__ __forceinline__ void with_function(Activation activation, Body body) {
  if constexpr (kForm == PointwiseForm::kWholeScaled) {
    body(Identity{});
  } else {
    with_activation<X>(activation, body);
  }
}

// Calls `body(x, y, form)`.
template <class Body>
void with_form(const ActivationProblem& p, bool others_are_aligned, Body body) {
  require(!p.scales.any() || p.activation == Activation::kIdentity, "scales take no activation");
  const bool whole = others_are_aligned && p.width % kPackSize == 0 &&
                     vector_aligned(p.x, p.bias.data, p.scales.by_column.data);
  with_type_pair(p.x_dtype, p.y_dtype, [&](auto x, auto y) {
    if (!whole) return body(x, y, std::integral_constant<PointwiseForm, PointwiseForm::kAny>{});
    if (p.scales.any())
      return body(x, y, std::integral_constant<PointwiseForm, PointwiseForm::kWholeScaled>{});
    body(x, y, std::integral_constant<PointwiseForm, PointwiseForm::kWholeActivated>{});
  });
}

}  // namespace

template <class X, class Y, PointwiseForm kForm>
__global__ void __launch_bounds__(kStackedBlockThreads)
    bias_activation_dropout_forward(const ActivationForwardParams params, unsigned chunks) {
  await_earlier_kernels();
  constexpr bool kWhole = kForm != PointwiseForm::kAny,
                 kScaled = kForm != PointwiseForm::kWholeActivated;
  constexpr int kRows = rows_per_thread(sizeof(Y));
  const ActivationProblem& p = params.problem;
  const ThreadPacks<kRows, kWhole> packs(blockIdx.x / chunks, blockIdx.x % chunks, p.rows, p.width);
  Pack<X> x[kRows];
  Pack<Y> residual[kRows];
  packs.load(x, p.x, p.width);
  packs.load(residual, params.residual, p.width);
  const PackDropout<kRows> dropout(p.dropout, packs);
  float bias[kPackSize], scale[kPackSize], path[kRows];
  packs.load_vector(bias, p.bias);
  if constexpr (kScaled) {
    packs.load_vector(scale, p.scales.by_column, 1.f);
    load_path_factors(path, p.scales, packs.first_row);
  }

  with_function<X, kForm>(p.activation, [&](auto activation) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float y[kPackSize];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        float factor = dropout.factor(r, i);
        if constexpr (kScaled) factor *= path[r] * scale[i];
        y[i] = residual[r][i] + activation.value(x[r][i] + bias[i], factor);
      }
      packs.store(r, Pack<Y>(y), params.y, p.width);
    }
  });
}

template <class X, class Y, PointwiseForm kForm>
__global__ void __launch_bounds__(kStackedBlockThreads, kBackwardBlocksPerMultiprocessor)
    bias_activation_dropout_backward(const ActivationBackwardParams params, unsigned chunks) {
  await_earlier_kernels();
  constexpr bool kWhole = kForm != PointwiseForm::kAny,
                 kScaled = kForm != PointwiseForm::kWholeActivated;
  constexpr int kRows = rows_per_thread(sizeof(Y));
  using Packs = ThreadPacks<kRows, kWhole>;
  const ActivationProblem& p = params.problem;
  const unsigned chunk = blockIdx.x % chunks;
  const unsigned partial_row = blockIdx.x / chunks;
  const Packs columns(0, chunk, p.rows, p.width);
  float bias[kPackSize], scale[kPackSize], path[kRows];
  columns.load_vector(bias, p.bias);
  if constexpr (kScaled) columns.load_vector(scale, p.scales.by_column, 1.f);
  float grad_bias[kPackSize] = {}, grad_scale[kPackSize] = {};

  for (int64_t step = last_step<kRows>(p.rows) - partial_row; step >= 0;
       step -= gridDim.x / chunks) {
    const Packs packs(step, chunk, p.rows, p.width);
    Pack<X> x[kRows];
    Pack<Y> grad_y[kRows];
    packs.load(x, p.x, p.width);
    packs.load(grad_y, params.grad_y, p.width);
    const PackDropout<kRows> dropout(p.dropout, packs);
    if constexpr (kScaled) load_path_factors(path, p.scales, packs.first_row);

    with_function<X, kForm>(p.activation, [&](auto activation) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (r >= packs.rows) break;
        float grad_x[kPackSize];
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {
          grad_x[i] = activation.backward(x[r][i] + bias[i], grad_y[r][i] * dropout.factor(r, i));
          if constexpr (kScaled) {
            grad_scale[i] += grad_x[i] * path[r] * (x[r][i] + bias[i]);
            grad_x[i] *= path[r] * scale[i];
          }
          grad_bias[i] += grad_x[i];
        }
        packs.store(r, Pack<X>(grad_x), params.grad_x, p.width);
      }
    });
  }
  if (params.bias_partials != nullptr)
    store_column_sums(grad_bias, columns, params.bias_partials + partial_row * p.width);
  if (kScaled && params.scale_partials != nullptr)
    store_column_sums(grad_scale, columns, params.scale_partials + partial_row * p.width);
}

int64_t activation_partial_rows(int64_t rows, int64_t width, int multiprocessors) {
  if (width == 0) return 0;
  const RowTeams shape = teams_for(width);
  const int resident = multiprocessors * kBackwardBlocksPerMultiprocessor;
  return std::min(shape.steps(rows, rows_per_thread(sizeof(__half))),
                  std::max<int64_t>(1, resident / ceil_div(width, shape.columns())));
}

void launch_activation_forward(const ActivationForwardParams& params, cudaStream_t stream) {
  const ActivationProblem& p = params.problem;
  if (p.rows == 0 || p.width == 0) return;
  const RowTeams shape = teams_for(p.width);
  const unsigned chunks = grid_size(ceil_div(p.width, shape.columns()));
  const unsigned blocks =
      grid_size(shape.steps(p.rows, rows_per_thread(size_of(p.y_dtype))) * chunks);
  const bool aligned = vector_aligned(params.residual, params.y);
  with_form(p, aligned, [&](auto x, auto y, auto form) {
    launch_kernel("bias_activation_dropout_forward",
                  bias_activation_dropout_forward<decltype(x), decltype(y), form()>,
                  {blocks, block_shape(shape)}, stream, params, chunks);
  });
}

void launch_activation_backward(const ActivationBackwardParams& params, cudaStream_t stream) {
  const ActivationProblem& p = params.problem;
  if (p.rows == 0 || p.width == 0) return;
  const RowTeams shape = teams_for(p.width);
  const unsigned chunks = grid_size(ceil_div(p.width, shape.columns()));
  const unsigned blocks = grid_size(params.partial_rows * chunks);
  const bool aligned =
      vector_aligned(params.grad_y, params.grad_x, params.bias_partials, params.scale_partials);
  with_form(p, aligned, [&](auto x, auto y, auto form) {
    launch_kernel("bias_activation_dropout_backward",
                  bias_activation_dropout_backward<decltype(x), decltype(y), form()>,
                  {blocks, block_shape(shape)}, stream, params, chunks);
  });
}

}  // namespace tileformer
