// Operands and products for all three types. A float32 is three bfloat16 parts, and a product of
// two is six products of parts. Tensor cores truncate as they accumulate, so they sum only one
// tile's terms, the smallest first, and ordinary additions take it from there.
#pragma once

#include "common/hopper/group_mma.cuh"
#include "common/split.cuh"
#include "common/tile_copy.cuh"
#include "kernels/feed_forward/hopper/tiles.cuh"

namespace tileformer::feed_forward {

using hopper::GroupResult;
using hopper::kGroupThreads;
using hopper::kSliceDepth;
using hopper::Summed;

using HiddenTile = GroupResult<kTileSize>;

template <class T>
constexpr bool kSplit = std::is_same_v<T, float>;
template <class T>
constexpr int kParts = kSplit<T> ? kSplitParts : 1;
template <class T>
using Part = std::conditional_t<kSplit<T>, __nv_bfloat16, T>;

template <class T, class Tile>
struct alignas(1024) SharedParts {
  Part<T> parts[kParts<T>][Tile::kSize];

  template <Summed kSummed>
  __device__ __forceinline__ auto operand(int part) const {
    return hopper::SharedOperand<Part<T>, Tile, kSummed>(parts[part]);
  }

  // By a warpgroup, from the matrix's corner, with zeros beyond its ends. Any pitch will do. The
  // copy is complete once the thread's cp.async groups are.
  __device__ __forceinline__ void load(const GlobalMatrix<const T>& matrix) {
    if (matrix.pitch % kChunk != 0) return load_through_registers<false>(matrix);
    if constexpr (kSplit<T>) {
      load_through_registers<true>(matrix);
    } else {
      visit_chunks(matrix, [&](const T* source, int offset, int count) {
        copy_async(parts[0] + offset, source, count > 0);
      });
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ static void visit_chunks(const GlobalMatrix<const T>& matrix,
                                                      Visit visit) {
    for_each_chunk<Tile, kGroupThreads>(
        threadIdx.x % kGroupThreads, matrix.rows, matrix.columns,
        [&](TileCoordinate at, int offset, bool inside) {
          visit(matrix.data + at.row * matrix.pitch + at.column, offset,
                inside ? min(matrix.columns - at.column, kChunk) : 0);
        });
  }

  template <bool kWhole>
  __device__ __forceinline__ void load_through_registers(const GlobalMatrix<const T>& matrix) {
    Pack<T> packs[Tile::kSize / kChunk / kGroupThreads];
    Pack<T>* next = packs;
    visit_chunks(matrix, [&](const T* source, int, int count) {
      *next++ = Pack<T>::template load<kWhole>(source, count);
    });
    next = packs;
    visit_chunks(matrix, [&](const T*, int offset, int) { store(*next++, offset); });
  }

  __device__ __forceinline__ void store(const Pack<T>& pack, int offset) {
    if constexpr (kSplit<T>) {
      uint32_t words[kChunk / 2][kSplitParts];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) split_pair(pack[2 * i], pack[2 * i + 1], words[i]);
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) {
        *reinterpret_cast<uint4*>(parts[part] + offset) = {words[0][part], words[1][part],
                                                           words[2][part], words[3][part]};
      }
    } else {
      pack.template store<true>(parts[0] + offset, kPackSize);
    }
  }
};

template <class T>
struct RegisterParts {
  hopper::RegisterOperand<Part<T>, kTileSize> parts[kParts<T>];

  __device__ __forceinline__ explicit RegisterParts(const HiddenTile& tile) {
    if constexpr (kSplit<T>) {
      parts[0].for_each_word([&](int i, int pair, uint32_t&) {
        uint32_t words[kSplitParts];
        split_pair(tile.at[i][2 * pair], tile.at[i][2 * pair + 1], words);
#pragma unroll
        for (int part = 0; part < kSplitParts; ++part) parts[part].word(i, pair) = words[part];
      });
    } else {
      parts[0].round_from(tile);
    }
#pragma unroll
    for (auto& part : parts) hopper::pin(part);
  }
};

// How a warpgroup starts its products. The groups of a block take turns, so that one's arithmetic
// falls beside another's products.
class Issuer {
 public:
  // `exact` false leaves out the three smallest products of parts, which keeps 16 bits.
  __device__ __forceinline__ Issuer(int group, int groups, bool exact)
      : own_(kFirstBarrier + group),
        next_(kFirstBarrier + (group + 1 == groups ? 0 : group + 1)),
        exact_(exact) {}

  // Around all of a group's products.
  __device__ __forceinline__ void open() const {
    if (next_ == kFirstBarrier) end_turn();
  }
  __device__ __forceinline__ void close() const {
    if (own_ == kFirstBarrier) begin_turn();
  }

  // Calls `multiply(part of a, part of b, whether it is the first)` for each product of parts.
  template <class T, class Multiply>
  __device__ __forceinline__ void start(Multiply multiply) const {
    const auto in_turn = [&](auto issue) {
      begin_turn();
      cute::warpgroup_arrive();
      issue();
      cute::warpgroup_commit_batch();
      end_turn();
    };
    const auto largest_three = [&](bool first) {
      multiply(kHighPart, kMiddlePart, first);
      multiply(kMiddlePart, kHighPart, false);
      multiply(kHighPart, kHighPart, false);
    };
    if constexpr (!kSplit<T>) {
      in_turn([&] { multiply(0, 0, true); });
    } else if (exact_) {
      in_turn([&] {
        multiply(kHighPart, kLowPart, true);
        multiply(kLowPart, kHighPart, false);
        multiply(kMiddlePart, kMiddlePart, false);
        largest_three(false);
      });
    } else {
      in_turn([&] { largest_three(true); });
    }
  }

  static constexpr int kFirstBarrier = 4;  // after the block's own, and one for each group

  __device__ __forceinline__ void begin_turn() const {
    if (own_ == next_) return;
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kGroupThreads) : "memory");
  }

  __device__ __forceinline__ void end_turn() const {
    if (own_ == next_) return;
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * kGroupThreads) : "memory");
  }

  int own_;
  int next_;
  bool exact_;
};

// Starts result = a @ b, summed over the width.
template <int kWidth, Summed kSummedOfA, Summed kSummedOfB, class T, class TileA, class TileB>
__device__ __forceinline__ void start_widening(HiddenTile& result, const SharedParts<T, TileA>& a,
                                               const SharedParts<T, TileB>& b,
                                               const Issuer& issuer) {
  using E = hopper::CuteType<Part<T>>;
  issuer.start<T>([&](int part_of_a, int part_of_b, bool first) {
    const auto left = a.template operand<kSummedOfA>(part_of_a);
    const auto right = b.template operand<kSummedOfB>(part_of_b);
    using Atom =
        decltype(hopper::gmma::ss_op_selector<E, E, float, hopper::AtomShape<kTileSize>,
                                              decltype(left)::kMajor, decltype(right)::kMajor>());
#pragma unroll
    for (int k = 0; k < kWidth; k += kSliceDepth) {
      hopper::issue<Atom>(result, !first || k > 0, left.slice(k), right.slice(k));
    }
  });
}

// Starts result = a @ b, or += for 16-bit types, summed over a tile's 64 columns.
template <Summed kSummedOfB, int kWidth, class T, class TileB>
__device__ __forceinline__ void start_narrowing(GroupResult<kWidth>& result, RegisterParts<T>& a,
                                                const SharedParts<T, TileB>& b,
                                                const Issuer& issuer) {
  using E = hopper::CuteType<Part<T>>;
  issuer.start<T>([&](int part_of_a, int part_of_b, bool first) {
    const auto right = b.template operand<kSummedOfB>(part_of_b);
    using Atom =
        decltype(hopper::gmma::rs_op_selector<E, E, float, hopper::AtomShape<kWidth>,
                                              hopper::gmma::Major::K, decltype(right)::kMajor>());
#pragma unroll
    for (int k = 0; k < kTileSize; k += kSliceDepth) {
      auto& left = a.parts[part_of_a].slices[k / kSliceDepth];
      hopper::issue<Atom>(result, !kSplit<T> || !first || k > 0, left.atom(0, 0), left.atom(0, 1),
                          left.atom(0, 2), left.atom(0, 3), right.slice(k));
    }
  });
}

// addend + the true value of an element of a product.
template <class T>
__device__ __forceinline__ float plus_product(float addend, float product) {
  return kSplit<T> ? fmaf(product, kUndoSplitScales, addend) : addend + product;
}

template <class T>
__device__ __forceinline__ float true_value(float product) {
  return kSplit<T> ? product * kUndoSplitScales : product;
}

}  // namespace tileformer::feed_forward
