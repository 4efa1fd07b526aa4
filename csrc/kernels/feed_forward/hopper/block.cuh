// A block has one warpgroup that fills a ring of stages, and two or three that multiply:
//
//   pass                    a group holds 64 rows of     a stage has 64 more of
//   forward                 x                            W1, W2, b1
//   the input's gradient    grad, and x unless gated     W1, W2, b1
//   the weights' gradients  W1, W2                       x, grad
//
// The filler splits float32 into parts on the way, and draws the dropout words or loads the gates.
#pragma once

#include "common/hopper/ring.cuh"
#include "kernels/feed_forward/feed_forward.h"
#include "kernels/feed_forward/hopper/products.cuh"

namespace tileformer::feed_forward {

// kGatedBackward is ReLU's backward, which reads the forward's gates.
template <class Element, int kBuiltWidth, Pass kWhich, bool kGatedBackward>
struct Traits {
  using T = Element;
  static constexpr int kWidth = kBuiltWidth;
  static constexpr Pass kPass = kWhich;
  static constexpr bool kGated = kGatedBackward;
  static constexpr bool kHoldsWeights = kPass == Pass::kWeightGradients;
  static constexpr int kGroups = most_groups(kPass, kGated);
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kRegistersAtLaunch = kGroups == 3 ? 128 : 168;
  static constexpr int kGroupRegisters = kGroups == 3 ? 144 : 216;
  static constexpr int kFillerRegisters = kGroups == 3 ? 80 : 72;

  using Rows = SharedParts<T, RowTile<kWidth>>;
  using Down = SharedParts<T, DownTile<kWidth>>;

  struct Tokens {
    Rows matrices[held_matrices(kPass, kGated)];

    __device__ __forceinline__ Rows& input() { return matrices[0]; }
    __device__ __forceinline__ Rows& grad() {
      return matrices[sizeof(matrices) / sizeof(Rows) - 1];
    }
  };

  struct Weights {
    Rows up;
    Down down;
  };

  using Held = std::conditional_t<kHoldsWeights, Weights, Tokens>;

  struct Stage : std::conditional_t<kHoldsWeights, Tokens, Weights> {
    TileWords words[kGroups];
    alignas(8) float bias[kTileSize];
  };

  static constexpr int kStages = std::min<int>(
      4, (hopper::kSharedMemoryLimit - 1024 - kGroups * sizeof(Held)) / sizeof(Stage));
  using Ring = hopper::Ring<kStages>;

  struct Storage {
    Held held[kGroups];
    Stage stages[kStages];
    Ring ring;
  };
};

template <class T>
__device__ __forceinline__ GlobalMatrix<const T> matrix(const void* data, int rows, int columns) {
  return {static_cast<const T*>(data), columns, rows, columns};
}

template <class K>
__device__ __forceinline__ void load_tiles(typename K::Tokens& tiles, const Operands& p,
                                           int first) {
  const auto from = [&](const void* data) {
    return matrix<typename K::T>(data, p.shape.tokens, p.shape.width).from(first);
  };
  if (K::kPass != Pass::kInputGradient || !K::kGated) tiles.input().load(from(p.input));
  if (K::kPass != Pass::kForward) tiles.grad().load(from(p.grad_branch));
}

template <class K>
__device__ __forceinline__ void load_tiles(typename K::Weights& tiles, const Operands& p,
                                           int first) {
  using T = typename K::T;
  tiles.up.load(matrix<T>(p.up_weight, p.shape.hidden, p.shape.width).from(first));
  tiles.down.load(matrix<T>(p.down_weight, p.shape.width, p.shape.hidden).from(0, first));
}

__device__ __forceinline__ float bias_of(const Operands& p, int unit) {
  const void* data = p.up_bias.data;
  if (data == nullptr || unit >= p.shape.hidden) return 0.f;
  if (p.up_bias.dtype == DType::kFloat32) return static_cast<const float*>(data)[unit];
  const uint32_t bits = static_cast<const uint16_t*>(data)[unit];
  return p.up_bias.dtype == DType::kFloat16 ? unpack_pair<__half>(bits, false)
                                            : unpack_pair<__nv_bfloat16>(bits, false);
}

__device__ __forceinline__ uint32_t& gate_word(const Operands& p, WordPlace place) {
  return p.gates[int64_t{place.word} * p.shape.tokens + place.row];
}

// A filler thread's word of each group's tile.
template <class K>
__device__ __forceinline__ void find_words(uint32_t (&words)[K::kGroups], const Operands& p,
                                           uint64_t key, const BlockWork& work, int step) {
  const auto place_of = [&](int group) {
    const int held = work.first_tile + group;
    return WordPlace{
        (K::kHoldsWeights ? step : held) * kTileSize + threadIdx.x % kTileSize,
        (K::kHoldsWeights ? held : step) * TileWords::kWords + threadIdx.x / kTileSize};
  };
  if constexpr (K::kGated) {
#pragma unroll
    for (int group = 0; group < K::kGroups; ++group) {
      const WordPlace place = place_of(group);
      words[group] = group < work.groups && place.row < p.shape.tokens ? gate_word(p, place) : 0;
    }
  } else if (p.dropout.active()) {
    p.dropout.keep_words(key, words, place_of);
  } else {
#pragma unroll
    for (uint32_t& word : words) word = ~0U;
  }
}

// By the block's first warpgroup. Copies of 16-bit tiles are asynchronous, so a stage of those is
// handed over one step late.
template <class K>
__device__ __forceinline__ void fill_stages(const Operands& p, const BlockWork& work) {
  constexpr bool kLate = !kSplit<typename K::T>;
  constexpr bool kNeedsBias = !K::kHoldsWeights && !K::kGated;
  static_assert(K::kStages >= (kLate ? 3 : 2));
  auto& shared = hopper::shared_storage<typename K::Storage>();
  const uint64_t key = K::kGated ? 0 : p.dropout.key();
  typename K::Ring::Position at, finished;
  const auto hand_over = [&] {
    hopper::fence_for_async_readers();
    shared.ring.full(finished).arrive();
    finished.advance();
  };
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
    const float bias = kNeedsBias ? bias_of(p, step * kTileSize + threadIdx.x % kTileSize) : 0.f;
    uint32_t words[K::kGroups];
    if constexpr (K::kGated || !kLate) find_words<K>(words, p, key, work, step);
    typename K::Stage& stage = shared.stages[at.stage];
    shared.ring.await_empty(at);
    load_tiles<K>(stage, p, step * kTileSize);
    if constexpr (kLate) {
      cute::cp_async_fence();
      cute::cp_async_wait<1>();
      if (step > work.first_step) hand_over();
      if constexpr (!K::kGated) find_words<K>(words, p, key, work, step);
    }
#pragma unroll
    for (int group = 0; group < K::kGroups; ++group) {
      stage.words[group].at[threadIdx.x / kTileSize][threadIdx.x % kTileSize] = words[group];
    }
    if (kNeedsBias && threadIdx.x < kTileSize) stage.bias[threadIdx.x] = bias;
    if constexpr (!kLate) hand_over();
  }
  if constexpr (kLate) {
    cute::cp_async_wait<0>();
    hand_over();
  }
}

// What a multiplying warpgroup does in every pass.
template <class K>
class Group {
  using T = typename K::T;

 public:
  using Total = GroupResult<K::kWidth>;

  __device__ __forceinline__ Group(const PassParams& p, const BlockWork& work, int warp)
      : work_(work),
        warp_(warp),
        issuer_(p.turns ? index() : 0, p.turns ? work.groups : 1, !p.operands.allow_tf32) {
    load_tiles<K>(held(), p.operands, (work.first_tile + index()) * kTileSize);
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    hopper::fence_for_async_readers();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + index()), "n"(kGroupThreads) : "memory");
  }

  __device__ __forceinline__ int index() const { return warp_ / hopper::kGroupWarps; }
  __device__ __forceinline__ int first_row_of_warp() const {
    return work_.first_tile * kTileSize + warp_ * hopper::kWarpRows;
  }
  __device__ __forceinline__ typename K::Held& held() const { return shared().held[index()]; }

  // Calls `body(stage, step)`, which leaves no product running.
  template <class Body>
  __device__ __forceinline__ void for_each_stage(Body body) const {
    typename K::Ring::Position at;
    issuer_.open();
#pragma unroll 1
    for (int step = work_.first_step; step < work_.end_step; ++step) {
      shared().ring.await_full(at);
      body(shared().stages[at.stage], step);
      shared().ring.release(at);
    }
    issuer_.close();
  }

  __device__ __forceinline__ auto bits(const typename K::Stage& stage) const {
    using Bits = std::conditional_t<K::kHoldsWeights, UnitRowBits, TokenRowBits>;
    return Bits::read(stage.words[index()], warp_ % hopper::kGroupWarps * hopper::kWarpRows,
                      lane_index());
  }

  // Starts result = a @ b, summed over the width.
  template <Summed kSummedOfA, Summed kSummedOfB, class A, class B>
  __device__ __forceinline__ void widen(HiddenTile& result, const A& a, const B& b) const {
    start_widening<K::kWidth, kSummedOfA, kSummedOfB>(result, a, b, issuer_);
  }

  // total += tile @ b. For 16-bit types it is only started.
  template <Summed kSummedOfB, class B>
  __device__ __forceinline__ void narrow(Total& total, const HiddenTile& tile, const B& b) const {
    RegisterParts<T> a(tile);
    if constexpr (kSplit<T>) {
      Total run(Unwritten{});
      start_narrowing<kSummedOfB>(run, a, b, issuer_);
      hopper::await_products(run);
      total.for_each([&](int i, int j, float& sum) { sum = plus_product<T>(sum, run.at[i][j]); });
    } else {
      hopper::pin(total);
      start_narrowing<kSummedOfB>(total, a, b, issuer_);
    }
  }

 private:
  __device__ __forceinline__ static typename K::Storage& shared() {
    return hopper::shared_storage<typename K::Storage>();
  }

  BlockWork work_;
  int warp_;  // among those that multiply
  Issuer issuer_;
};

}  // namespace tileformer::feed_forward
