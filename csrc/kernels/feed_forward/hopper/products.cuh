// Products for all three types. One of two float32 tiles is six products of their parts. Tensor
// cores truncate as they accumulate, so they sum only one tile's terms, the smallest first, and
// ordinary additions take it from there.
#pragma once

#include "kernels/feed_forward/hopper/shared_parts.cuh"

namespace tileformer::feed_forward {

using hopper::GroupResult;

using HiddenTile = GroupResult<kTileSize>;

template <class T>
struct RegisterParts {
  hopper::RegisterOperand<Part<T>, kTileSize> parts[kParts<T>];

  __device__ __forceinline__ explicit RegisterParts(const HiddenTile& tile) {
    if constexpr (kSplit<T>) {
      parts[0].for_each_word([&](int i, int pair, uint32_t&) {
        uint32_t words[kSplitParts];
        split_pair<false>(tile.at[i][2 * pair], tile.at[i][2 * pair + 1], words);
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

// Calls `multiply(part of a, part of b, whether it is the first)` for each product of parts, as one
// batch. `exact` false leaves out the three smallest, which keeps 16 bits.
template <class T, class Multiply>
__device__ __forceinline__ void start_products(bool exact, Multiply multiply) {
  const auto batch = [](auto issue) {
    cute::warpgroup_arrive();
    issue();
    cute::warpgroup_commit_batch();
  };
  const auto largest_three = [&](bool first) {
    multiply(kHighPart, kMiddlePart, first);
    multiply(kMiddlePart, kHighPart, false);
    multiply(kHighPart, kHighPart, false);
  };
  if constexpr (!kSplit<T>) {
    batch([&] { multiply(0, 0, true); });
  } else if (exact) {
    batch([&] {
      multiply(kHighPart, kLowPart, true);
      multiply(kLowPart, kHighPart, false);
      multiply(kMiddlePart, kMiddlePart, false);
      largest_three(false);
    });
  } else {
    batch([&] { largest_three(true); });
  }
}

// Starts result = a @ b, summed over the width.
template <int kWidth, Summed kSummedOfA, Summed kSummedOfB, class T, class TileA, class TileB>
__device__ __forceinline__ void start_widening(HiddenTile& result, const SharedParts<T, TileA>& a,
                                               const SharedParts<T, TileB>& b, bool exact) {
  start_products<T>(exact, [&](int part_of_a, int part_of_b, bool first) {
    hopper::issue_from_shared<kWidth>(result, a.template operand<kSummedOfA>(part_of_a),
                                      b.template operand<kSummedOfB>(part_of_b), !first);
  });
}

// Starts result = a @ b, or += for 16-bit types, summed over a tile's 64 columns.
template <Summed kSummedOfB, int kWidth, class T, class TileB>
__device__ __forceinline__ void start_narrowing(GroupResult<kWidth>& result, RegisterParts<T>& a,
                                                const SharedParts<T, TileB>& b, bool exact) {
  start_products<T>(exact, [&](int part_of_a, int part_of_b, bool first) {
    hopper::issue_from_registers(result, a.parts[part_of_a],
                                 b.template operand<kSummedOfB>(part_of_b), !kSplit<T> || !first);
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
