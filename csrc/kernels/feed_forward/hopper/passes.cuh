// The three passes. With s = x @ W1^T + b1, and g the branch's gradient:
//
//   hidden = dropout(activation(s))         branch = hidden @ W2^T      grad_W2 = g^T @ hidden
//   grad_s = (g @ W2) * slope(s) * dropout  grad_x = grad_s @ W1        grad_W1 = grad_s^T @ x
//
// The weights' pass forms s and grad_s transposed, so that they too are operands in registers.
#pragma once

#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/feed_forward/hopper/result_rows.cuh"

namespace tileformer::feed_forward {

constexpr Summed kColumns = Summed::kColumns;
constexpr Summed kRows = Summed::kRows;

// Where the rows are tokens.
template <class T>
__device__ __forceinline__ void add_bias(HiddenTile& s, const float (&bias)[kTileSize]) {
  s.for_each([&](int, int j, float& value) {
    value = plus_product<T>(bias[fragment_column(lane_index(), j)], value);
  });
}

__device__ __forceinline__ void store_gates(const Operands& p, HiddenTile& hidden, int first_token,
                                            int step) {
  TokenRowBits open;
  hidden.for_each([&](int i, int j, float value) {
    if (value != 0.f) open.bits |= TokenRowBits::mask(i, j);
  });
#pragma unroll
  for (int distance = 1; distance < kQuadSize; distance *= 2) {
    open.trade(__shfl_xor_sync(kWholeWarp, open.bits, distance), lane_index(), distance);
  }
  WordPlace place = TokenRowBits::traded_place(lane_index());
  place.row += first_token, place.word += step * TileWords::kWords;
  if (place.row < p.shape.tokens) gate_word(p, place) = open.bits;
}

template <class K>
__device__ __forceinline__ void forward(const Operands& p, const Group<K>& group,
                                        typename Group<K>::Total& branch) {
  using T = typename K::T;
  group.for_each_stage([&](typename K::Stage& stage, int step) {
    HiddenTile s(Unwritten{});
    group.template widen<kColumns, kColumns>(s, group.held().input(), stage.up);
    const auto kept = group.bits(stage);
    hopper::await_products(s);
    add_bias<T>(s, stage.bias);
    with_activation<T>(p.activation, [&]<class Function>(Function function) {
      s.for_each([&](int i, int j, float& value) {
        // ReLU would hide an overflow to -inf, but lets NaN through.
        if (kSplit<T> && std::is_same_v<Function, Relu>) value = fmaf(value, 0.f, value);
        value = function.value(value, kept(i, j) ? p.dropout.scale : 0.f);
      });
    });
    if (p.gates != nullptr) store_gates(p, s, group.first_row_of_warp(), step);
    group.template narrow<kColumns>(branch, s, stage.down);
    if constexpr (!kSplit<T>) hopper::await_products(branch);
  });
}

template <class K>
__device__ __forceinline__ void input_gradient(const Operands& p, const Group<K>& group,
                                               typename Group<K>::Total& grad_input) {
  using T = typename K::T;
  group.for_each_stage([&](typename K::Stage& stage, int) {
    HiddenTile s(Unwritten{}), grad(Unwritten{});
    if constexpr (K::kGated) {
      group.template widen<kColumns, kRows>(grad, group.held().grad(), stage.down);
    } else {
      group.template widen<kColumns, kColumns>(s, group.held().input(), stage.up);
    }
    const auto kept = group.bits(stage);
    if constexpr (K::kGated) {
      hopper::await_products(grad);
      grad.for_each([&](int i, int j, float& value) {
        value = kept(i, j) ? value * true_value<T>(p.dropout.scale) : 0.f;
      });
    } else {
      hopper::await_products(s);
      add_bias<T>(s, stage.bias);
      with_activation<T>(p.activation, [&](auto function) {
        s.for_each([&](int i, int j, float& value) {
          value = function.backward(value, kept(i, j) ? p.dropout.scale : 0.f);
        });
      });
      group.template widen<kColumns, kRows>(grad, group.held().grad(), stage.down);
      hopper::await_products(grad);
      grad.for_each([&](int i, int j, float& value) { value = true_value<T>(value) * s.at[i][j]; });
    }
    group.template narrow<kRows>(grad_input, grad, stage.up);
    if constexpr (!kSplit<T>) hopper::await_products(grad_input);
  });
}

template <class K>
struct WeightGradients {
  typename Group<K>::Total up, down;
  double bias[2] = {};  // of the lane's own tokens
};

template <class K>
__device__ __forceinline__ void weight_gradients(const Operands& p, const Group<K>& group,
                                                 WeightGradients<K>& sums) {
  using T = typename K::T;
  const int unit = group.first_row_of_warp() + fragment_row(lane_index(), 0);
  const float bias[2] = {Bias(p, unit).value(), Bias(p, unit + fragment_row(0, 1)).value()};
  group.for_each_stage([&](typename K::Stage& stage, int) {
    HiddenTile hidden(Unwritten{}), slope(Unwritten{});
    group.template widen<kColumns, kColumns>(hidden, group.held().up, stage.input());
    const auto kept = group.bits(stage);
    hopper::await_products(hidden);
    hidden.for_each([&](int i, int, float& value) { value = plus_product<T>(bias[i], value); });
    if constexpr (K::kGated) {
      hidden.for_each(
          [&](int i, int j, float& value) { value = kept(i, j) ? value * p.dropout.scale : 0.f; });
    } else {
      with_activation<T>(p.activation, [&](auto function) {
        hidden.for_each([&](int i, int j, float& value) {
          const float factor = kept(i, j) ? p.dropout.scale : 0.f;
          slope.at[i][j] = function.backward(value, factor);
          value = function.value(value, factor);
        });
      });
    }
    group.template narrow<kRows>(sums.down, hidden, stage.grad());

    HiddenTile grad(Unwritten{});
    group.template widen<kRows, kColumns>(grad, group.held().down, stage.grad());
    hopper::await_products(grad, sums.down);
    float row_sums[2] = {};
    grad.for_each([&](int i, int j, float& value) {
      if constexpr (K::kGated) {
        value = kept(i, j) ? value * true_value<T>(p.dropout.scale) : 0.f;
      } else {
        value = true_value<T>(value) * slope.at[i][j];
      }
      row_sums[i] += value;
    });
    sums.bias[0] += row_sums[0], sums.bias[1] += row_sums[1];
    group.template narrow<kRows>(sums.up, grad, stage.input());
    if constexpr (!kSplit<T>) hopper::await_products(sums.up);
  });
}

template <class K>
__device__ __forceinline__ void multiply_stages(const PassParams& p, const Sources& sources,
                                                const BlockWork& work, int warp) {
  const Group<K> group(p, sources, work, warp);
  ResultRows<K> rows(p, work, group.first_row_of_warp());
  if constexpr (K::kHoldsWeights) {
    WeightGradients<K> sums;
    weight_gradients(p.operands, group, sums);
    rows.inspect(sums.up), rows.inspect(sums.down);
    rows.decide();
    rows.store(sums.up, p.rows), rows.store(sums.down, {p.down_weight});
#pragma unroll
    for (int i = 0; i < 2; ++i) rows.store(i, reduce_over_quad(sums.bias[i], Sum{}), p.up_bias);
  } else {
    typename Group<K>::Total total;
    if constexpr (K::kPass == Pass::kForward) {
      forward(p.operands, group, total);
    } else {
      input_gradient(p.operands, group, total);
    }
    rows.inspect(total);
    rows.decide();
    rows.store(total, p.rows);
  }
  rows.finish();
}

template <class K>
__device__ __forceinline__ void run_pass(const PassParams& p, const Sources& sources) {
  const BlockWork work = p.plan.work(blockIdx.x);
  if (threadIdx.x == 0) hopper::shared_storage<typename K::Storage>().initialise(work.groups);
  __syncthreads();
  await_earlier_kernels();

  const int warp = warp_index() - hopper::kGroupWarps;
  if (warp < 0) {
    hopper::set_register_count<K::kFillerRegisters, K::kRegistersAtLaunch>();
    fill_stages<K>(p.operands, sources, work);
  } else {
    hopper::set_register_count<K::kGroupRegisters, K::kRegistersAtLaunch>();
    if (warp < work.groups * hopper::kGroupWarps) multiply_stages<K>(p, sources, work, warp);
  }
}

// A kernel for each pass, so that a profile tells them apart.
template <class T, int kWidth>
__global__ void __launch_bounds__(Traits<T, kWidth, Pass::kForward, false>::kThreads, 1)
    narrow_forward(const __grid_constant__ PassParams p, const __grid_constant__ Sources sources) {
  run_pass<Traits<T, kWidth, Pass::kForward, false>>(p, sources);
}

template <class T, int kWidth, bool kGated>
__global__ void __launch_bounds__(Traits<T, kWidth, Pass::kInputGradient, kGated>::kThreads, 1)
    narrow_input_gradient(const __grid_constant__ PassParams p,
                          const __grid_constant__ Sources sources) {
  run_pass<Traits<T, kWidth, Pass::kInputGradient, kGated>>(p, sources);
}

template <class T, int kWidth, bool kGated>
__global__ void __launch_bounds__(Traits<T, kWidth, Pass::kWeightGradients, kGated>::kThreads, 1)
    narrow_weight_gradients(const __grid_constant__ PassParams p,
                            const __grid_constant__ Sources sources) {
  run_pass<Traits<T, kWidth, Pass::kWeightGradients, kGated>>(p, sources);
}

template <class K>
void launch_with(const char* name, void (*kernel)(PassParams, Sources), const PassParams& p,
                 cudaStream_t stream) {
  const Operands& in = p.operands;
  const auto [dtype, tokens, width, hidden] = in.shape;
  const Sources sources{
      K::Rows::source(in.input, tokens, width), K::Rows::source(in.grad_branch, tokens, width),
      K::Rows::source(in.up_weight, hidden, width), K::Down::source(in.down_weight, width, hidden)};
  launch_kernel(name, kernel,
                {grid_size(int64_t{p.plan.blocks_a_share()} * p.plan.shares), K::kThreads,
                 sizeof(typename K::Storage)},
                stream, p, sources);
}

template <class T, int kWidth>
void launch_at_width(Pass pass, const PassParams& p, cudaStream_t stream) {
  if (pass == Pass::kForward) {
    return launch_with<Traits<T, kWidth, Pass::kForward, false>>(
        "narrow_forward", narrow_forward<T, kWidth>, p, stream);
  }
  with_flag(p.operands.activation == Activation::kRelu, [&](auto gated) {
    constexpr bool kGated = decltype(gated)::value;
    if (pass == Pass::kInputGradient) {
      launch_with<Traits<T, kWidth, Pass::kInputGradient, kGated>>(
          "narrow_input_gradient", narrow_input_gradient<T, kWidth, kGated>, p, stream);
    } else {
      launch_with<Traits<T, kWidth, Pass::kWeightGradients, kGated>>(
          "narrow_weight_gradients", narrow_weight_gradients<T, kWidth, kGated>, p, stream);
    }
  });
}

template <class T>
void launch_pass(Pass pass, const PassParams& p, cudaStream_t stream) {
  constexpr int kWidest = widest(kSplit<T> ? DType::kFloat32 : DType::kBFloat16);
  switch (built_width(p.operands.shape.dtype, p.operands.shape.width)) {
    case kWidest / 4: return launch_at_width<T, kWidest / 4>(pass, p, stream);
    case kWidest / 2: return launch_at_width<T, kWidest / 2>(pass, p, stream);
    default: return launch_at_width<T, kWidest>(pass, p, stream);
  }
}

}  // namespace tileformer::feed_forward
