// A team of lanes holds one head, and goes through a token's heads with that token's cosines and
// sines in its registers. Nothing is saved: the backward works a norm's statistics out again.
#include <algorithm>

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/norm/heads.h"

namespace tileformer {
namespace {

using Features = float[kPackSize];

// In flight at once.
template <class T, bool kWhole>
constexpr int kHeadsAtOnce = kWhole ? rows_per_thread(sizeof(T)) : 1;

// A thread's pack in each head of one token.
template <class T, bool kWhole>
struct TokenHeads : ThreadPacks<1, kWhole> {
  static constexpr int kAtOnce = kHeadsAtOnce<T, kWhole>;

  __device__ __forceinline__ TokenHeads(const HeadParams& p, const HeadRun& run, int64_t step)
      : ThreadPacks<1, kWhole>(step, 0, p.tokens, p.head_size),
        start_(this->offset(0, p.pitch) + run.first_column),
        size_(p.head_size),
        heads_(run.heads) {}

  __device__ __forceinline__ void load(Pack<T> (&packs)[kAtOnce], const void* matrix,
                                       int first_head) const {
#pragma unroll
    for (int h = 0; h < kAtOnce; ++h) {
      packs[h] = Pack<T>::template load<kWhole>(
          static_cast<const T*>(matrix) + start_ + int64_t{first_head + h} * size_,
          matrix != nullptr && first_head + h < heads_ ? this->count(0) : 0);
    }
  }

  __device__ __forceinline__ void prefetch(const void* matrix, int first_head) const {
#pragma unroll
    for (int head = first_head; head < first_head + kAtOnce; ++head) {
      if (matrix != nullptr && head<heads_&& this->count(0)> 0)
        prefetch_to_l2(static_cast<const T*>(matrix) + start_ + int64_t{head} * size_);
    }
  }

  __device__ __forceinline__ void store(const Features& values, void* matrix, int head) const {
    Pack<T>(values).template store<kWhole>(static_cast<T*>(matrix) + start_ + int64_t{head} * size_,
                                           this->count(0));
  }

 private:
  int64_t start_;
  int size_;
  int heads_;
};

template <bool kWhole>
class Rotation {
 public:
  __device__ __forceinline__ Rotation(const RotationTables& tables, const PackPlace<1>& place)
      : half_(tables.size / 2), turned_(min(max(tables.size - column(), 0), kPackSize)) {
    const int64_t first = place.first_row % tables.rows * tables.size + column();
    load_floats<kWhole>(cos_, tables.cos, first, place.rows * turned_);
    load_floats<kWhole>(sin_, tables.sin, first, place.rows * turned_);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sin_[i] = is_in_first_half(i) ? -sin_[i] : sin_[i];
  }

  template <bool kBackward>
  __device__ __forceinline__ void apply(Features& x) const {
    Features sent, taken;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sent[i] = kBackward ? x[i] * sin_[i] : x[i];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) taken[i] = of_other_half(sent, i);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if ((kWhole ? 0 : i) < turned_)
        x[i] = fmaf(x[i], cos_[i], kBackward ? taken[i] : taken[i] * sin_[i]);
    }
  }

 private:
  __device__ __forceinline__ static int column() { return threadIdx.x * kPackSize; }
  __device__ __forceinline__ bool is_in_first_half(int i) const {
    return column() + (kWhole ? 0 : i) < half_;
  }

  __device__ __forceinline__ float of_other_half(const Features& x, int i) const {
    const auto at = [&](int distance) {
      const unsigned wanted = column() + i + distance;
      return __shfl_sync(kWholeWarp, x[kWhole ? i : wanted % kPackSize], wanted / kPackSize,
                         blockDim.x);
    };
    if constexpr (kWhole) return at(is_in_first_half(i) ? half_ : -half_);
    const float ahead = at(half_), behind = at(-half_);
    return is_in_first_half(i) ? ahead : behind;
  }

  int half_;
  int turned_;  // of this thread's features
  Features cos_;
  Features sin_;
};

__device__ __forceinline__ float team_mean(float value, int size) {
  float sum[1] = {value};
  TeamReducer()(sum, Sum{});
  return sum[0] * (1.f / size);
}

// Takes any mean off `x`, and returns the inverse of its deviation.
template <class Packs>
__device__ __forceinline__ float centre(Features& x, const HeadRun& run, const Packs& packs,
                                        int size) {
  // Twice, since one float cannot place a mean that is far from zero.
#pragma unroll 1
  for (int turn = 0; turn < 2 && run.norm == NormKind::kLayer; ++turn) {
    float sum = 0.f;
#pragma unroll
    for (const float value : x) sum += value;
    const float mean = team_mean(sum, size);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) x[i] = packs.has_column(i) ? x[i] - mean : 0.f;
  }
  float squares = 0.f;
#pragma unroll
  for (const float value : x) squares += value * value;
  return rsqrtf(team_mean(squares, size) + run.eps);
}

template <class Packs>
__device__ __forceinline__ void load_weight(Features& weight, const HeadRun& run,
                                            const Packs& packs) {
  packs.load_vector(weight, run.weight, 1.f);
#pragma unroll
  for (float& value : weight) value += run.weight_offset;
}

template <class T>
__device__ __forceinline__ void unpack(Features& values, const Pack<T>& pack) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = pack[i];
}

// Calls `body(element, whole)`.
template <class Body>
void with_head_form(const HeadParams& p, Body body) {
  require(p.head_size <= kWidestPreparedHead, "a head is too wide for a norm or a rotation");
  bool whole = (p.head_size | p.pitch) % kPackSize == 0 && p.tables.size % (2 * kPackSize) == 0 &&
               vector_aligned(p.source, p.target, p.tables.cos.data, p.tables.sin.data);
  for (const HeadRun& run : p.runs) whole &= vector_aligned(run.weight.data, run.bias.data);
  with_type(p.dtype,
            [&](auto element) { with_flag(whole, [&](auto flag) { body(element, flag); }); });
}

}  // namespace

template <class T, bool kWhole>
__global__ void __launch_bounds__(kStackedBlockThreads, 3)
    prepare_heads(const __grid_constant__ HeadParams p) {
  await_earlier_kernels();
  using Heads = TokenHeads<T, kWhole>;
  const HeadRun& run = p.runs[blockIdx.y];
  const Heads heads(p, run, gridDim.x - 1 - blockIdx.x);  // see last_step
  const Rotation<kWhole> rotation(run.rotates ? p.tables : RotationTables{}, heads);
  Features weight, bias;
  load_weight(weight, run, heads);
  heads.load_vector(bias, run.bias);

  for (int first = 0; first < run.heads; first += Heads::kAtOnce) {
    Pack<T> packs[Heads::kAtOnce];
    heads.load(packs, p.source, first);
#pragma unroll
    for (int h = 0; h < Heads::kAtOnce; ++h) {
      if (first + h >= run.heads) break;
      Features x;
      unpack(x, packs[h]);
      // Without a bias the scale comes last, so that this rounds as the GEMM's epilogue does.
      float first_scale = 1.f, last_scale = 1.f;
      if (run.norm != NormKind::kNone) {
        const float scale = centre(x, run, heads, p.head_size);
        run.bias.data != nullptr ? first_scale = scale : last_scale = scale;
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) x[i] = fmaf(x[i] * first_scale, weight[i], bias[i]);
      }
      if (run.rotates) rotation.template apply<false>(x);
#pragma unroll
      for (float& value : x) value *= last_scale;
      heads.store(x, p.target, first + h);
    }
  }
}

// See norm_backward.cu for the norm's formula.
template <class T, bool kWhole>
__global__ void __launch_bounds__(kStackedBlockThreads, 2)
    prepare_heads_backward(const __grid_constant__ HeadParams p) {
  await_earlier_kernels();
  using Heads = TokenHeads<T, kWhole>;
  const HeadRun& run = p.runs[blockIdx.y];
  const Heads columns(p, run, 0);
  Features weight, grad_weight = {}, grad_bias = {};
  load_weight(weight, run, columns);

  for (int64_t step = last_step<1>(p.tokens) - blockIdx.x; step >= 0; step -= gridDim.x) {
    const Heads heads(p, run, step);
    const Rotation<kWhole> rotation(run.rotates ? p.tables : RotationTables{}, heads);
    for (int first = 0; first < run.heads; first += Heads::kAtOnce) {
      Pack<T> grads[Heads::kAtOnce], sources[Heads::kAtOnce];
      heads.load(grads, p.target, first);
      heads.load(sources, p.source, first);
      heads.prefetch(p.target, first + Heads::kAtOnce);
      heads.prefetch(p.source, first + Heads::kAtOnce);
#pragma unroll
      for (int h = 0; h < Heads::kAtOnce; ++h) {
        if (first + h >= run.heads) break;
        Features g, n;
        unpack(g, grads[h]);
        if (run.rotates) rotation.template apply<true>(g);
        if (run.norm != NormKind::kNone) {
          unpack(n, sources[h]);
          const float inverse_deviation = centre(n, run, heads, p.head_size);
          float sum = 0.f, along = 0.f;
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            n[i] *= inverse_deviation;
            if (heads.rows > 0) grad_weight[i] += g[i] * n[i], grad_bias[i] += g[i];
            g[i] = __fmul_rn(g[i], weight[i]);
            sum += g[i], along += g[i] * n[i];
          }
          const float mean = run.norm == NormKind::kLayer ? team_mean(sum, p.head_size) : 0.f;
          along = team_mean(along, p.head_size);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i)
            g[i] = (g[i] - mean - n[i] * along) * inverse_deviation;
        }
        heads.store(g, p.target, first + h);
      }
    }
  }
  const int64_t own = int64_t{blockIdx.x} * p.head_size;
  if (run.weight_partials != nullptr)
    store_column_sums(grad_weight, columns, run.weight_partials + own);
  if (run.bias_partials != nullptr) store_column_sums(grad_bias, columns, run.bias_partials + own);
}

// Enough blocks that those of the queries and of the fewer keys even out.
int64_t head_partial_rows(int64_t tokens, int head_size, int multiprocessors) {
  return std::min<int64_t>(RowTeams::across(head_size).steps(tokens, 1), 4 * multiprocessors);
}

void launch_prepare_heads(const HeadParams& p, cudaStream_t stream) {
  if (p.head_size == 0) return;
  const RowTeams shape = RowTeams::across(p.head_size);
  const dim3 grid(grid_size(shape.steps(p.tokens, 1)), p.run_count);
  with_head_form(p, [&]<class T>(T, auto whole) {
    launch_kernel("prepare_heads", prepare_heads<T, whole()>, {grid, block_shape(shape)}, stream,
                  p);
  });
}

void launch_prepare_heads_backward(const HeadParams& p, cudaStream_t stream) {
  if (p.head_size == 0) return;
  const dim3 grid(grid_size(p.partial_rows), p.run_count);
  with_head_form(p, [&]<class T>(T, auto whole) {
    launch_kernel("prepare_heads_backward", prepare_heads_backward<T, whole()>,
                  {grid, block_shape(RowTeams::across(p.head_size))}, stream, p);
  });
}

}  // namespace tileformer
