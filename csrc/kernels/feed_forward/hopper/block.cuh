// A block has one warpgroup that fills a ring of stages, and two or three that multiply:
//
//   pass                    a group holds 64 rows of     a stage has 64 more of
//   forward                 x                            W1, W2, b1
//   the input's gradient    grad, and x unless gated     W1, W2, b1
//   the weights' gradients  W1, W2                       x, grad
//
// The filler splits float32 into parts on the way, and draws the dropout words or loads the gates.
#pragma once

#include <algorithm>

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
    hopper::Barrier held_landed[kGroups];

    __device__ __forceinline__ void initialise(int groups) {
      ring.initialise(kGroupThreads + 2 * Rows::kArrivals, groups * kGroupThreads);
      for (hopper::Barrier& landed : held_landed) {
        landed.initialise(kGroupThreads + held_matrices(kPass, kGated) * Rows::kArrivals);
      }
      hopper::publish_barriers();
    }
  };
};

struct Sources {
  Source input, grad, up, down;
};

// Every product has one operand from a stage, so those are the ones nudged: see split_pair.
template <class K>
__device__ __forceinline__ void load_tiles(typename K::Tokens& tiles, const Sources& from, int tile,
                                           hopper::Barrier& landed) {
  const TileCoordinate corner{tile * kTileSize, 0};
  if (K::kPass != Pass::kInputGradient || !K::kGated)
    tiles.input().template load<K::kHoldsWeights>(from.input, corner, landed);
  if (K::kPass != Pass::kForward)
    tiles.grad().template load<K::kHoldsWeights>(from.grad, corner, landed);
}

template <class K>
__device__ __forceinline__ void load_tiles(typename K::Weights& tiles, const Sources& from,
                                           int tile, hopper::Barrier& landed) {
  tiles.up.template load<!K::kHoldsWeights>(from.up, {tile * kTileSize, 0}, landed);
  tiles.down.template load<!K::kHoldsWeights>(from.down, {0, tile * kTileSize}, landed);
}

// An element of the bias, in its memory form so that nothing waits for it before `value`.
class Bias {
 public:
  __device__ __forceinline__ Bias(const Operands& p, int unit) : dtype_(p.up_bias.dtype) {
    const void* data = p.up_bias.data;
    const bool present = data != nullptr && unit < p.shape.hidden;
    if (present && dtype_ == DType::kFloat32) wide_ = static_cast<const float*>(data)[unit];
    if (present && dtype_ != DType::kFloat32) narrow_ = static_cast<const uint16_t*>(data)[unit];
  }

  __device__ __forceinline__ float value() {
    asm volatile("" : "+r"(narrow_));
    if (dtype_ == DType::kFloat32) return wide_;
    return dtype_ == DType::kFloat16 ? unpack_pair<__half>(narrow_, false)
                                     : unpack_pair<__nv_bfloat16>(narrow_, false);
  }

 private:
  DType dtype_;
  float wide_ = 0.f;
  uint32_t narrow_ = 0;
};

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

// By the block's first warpgroup.
template <class K>
__device__ __forceinline__ void fill_stages(const Operands& p, const Sources& sources,
                                            const BlockWork& work) {
  constexpr bool kNeedsBias = !K::kHoldsWeights && !K::kGated;
  auto& shared = hopper::shared_storage<typename K::Storage>();
  const uint64_t key = K::kGated ? 0 : p.dropout.key();
  typename K::Ring::Position at;
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, at.advance()) {
    Bias bias(p, step * kTileSize + threadIdx.x % kTileSize);
    uint32_t words[K::kGroups];
    if constexpr (K::kGated) find_words<K>(words, p, key, work, step);
    typename K::Stage& stage = shared.stages[at.stage];
    shared.ring.await_empty(at);
    load_tiles<K>(stage, sources, step, shared.ring.full(at));
    if constexpr (!K::kGated) find_words<K>(words, p, key, work, step);
#pragma unroll
    for (int group = 0; group < K::kGroups; ++group) {
      stage.words[group].at[threadIdx.x / kTileSize][threadIdx.x % kTileSize] = words[group];
    }
    if (kNeedsBias && threadIdx.x < kTileSize) stage.bias[threadIdx.x] = bias.value();
    shared.ring.full(at).arrive();
  }
}

// What a multiplying warpgroup does in every pass.
template <class K>
class Group {
  using T = typename K::T;

 public:
  using Total = GroupResult<K::kWidth>;

  __device__ __forceinline__ Group(const PassParams& p, const Sources& sources,
                                   const BlockWork& work, int warp)
      : work_(work), warp_(warp), exact_(!p.operands.allow_tf32) {
    hopper::Barrier& landed = shared().held_landed[index()];
    load_tiles<K>(held(), sources, work.first_tile + index(), landed);
    landed.arrive();
    landed.wait(0);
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
#pragma unroll 1
    for (int step = work_.first_step; step < work_.end_step; ++step) {
      shared().ring.await_full(at);
      body(shared().stages[at.stage], step);
      shared().ring.release(at);
    }
  }

  __device__ __forceinline__ auto bits(const typename K::Stage& stage) const {
    using Bits = std::conditional_t<K::kHoldsWeights, UnitRowBits, TokenRowBits>;
    return Bits::read(stage.words[index()], warp_ % hopper::kGroupWarps * hopper::kWarpRows,
                      lane_index());
  }

  // Starts result = a @ b, summed over the width.
  template <Summed kSummedOfA, Summed kSummedOfB, class A, class B>
  __device__ __forceinline__ void widen(HiddenTile& result, const A& a, const B& b) const {
    start_widening<K::kWidth, kSummedOfA, kSummedOfB>(result, a, b, exact_);
  }

  // total += tile @ b. For 16-bit types it is only started.
  template <Summed kSummedOfB, class B>
  __device__ __forceinline__ void narrow(Total& total, const HiddenTile& tile, const B& b) const {
    RegisterParts<T> a(tile);
    if constexpr (kSplit<T>) {
      Total run(Unwritten{});
      start_narrowing<kSummedOfB>(run, a, b, exact_);
      hopper::await_products(run);
      total.for_each([&](int i, int j, float& sum) { sum = plus_product<T>(sum, run.at[i][j]); });
    } else {
      hopper::pin(total);
      start_narrowing<kSummedOfB>(total, a, b, exact_);
    }
  }

 private:
  __device__ __forceinline__ static typename K::Storage& shared() {
    return hopper::shared_storage<typename K::Storage>();
  }

  BlockWork work_;
  int warp_;  // among those that multiply
  bool exact_;
};

}  // namespace tileformer::feed_forward
