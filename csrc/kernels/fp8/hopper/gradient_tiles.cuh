// The weight gradients' tiles, and who takes which element. This runs on the host too.
#pragma once

#include "common/hopper/descriptor.cuh"
#include "kernels/fp8/hopper/weight_gradients.h"

namespace tileformer::hopper {

constexpr int kBlockColumns = kGradientTile / kGradientClusterSize;  // of the wide operand
static_assert(kBlockColumns == kFp8Group);

// To TMA and to the swizzle, two FP8 values are one 16-bit element.
using WideTile = SharedTile<kStageTokens, kBlockColumns / 2>;
using NarrowTile = SharedTile<kGradientTile, kStageTokens / 2>;
using NarrowBox = SharedTile<kGradientTile / kGradientClusterSize, kStageTokens / 2>;

// What a cluster does in one turn.
struct GradientItem {
  int job;
  int wide_column;  // the cluster's first
  int narrow_column;
  int first_stage;
  int end_stage;

  // Neighbouring items share tokens and columns, so their operands meet in L2.
  TILEFORMER_HOST_DEVICE static GradientItem of(const WeightGradientParams& p, int index) {
    const auto& [whole, shared, all_shares] = p.tiles;
    const bool is_whole = index < whole;
    const int share = is_whole ? 0 : (index - whole) / shared, shares = is_whole ? 1 : all_shares;
    int tile = index - share * shared, job = 0;
    while (tile >= p.jobs[job].tiles()) tile -= p.jobs[job++].tiles();
    const int across = p.jobs[job].tiles_across();
    const int stages = ceil_div(p.jobs[job].tokens, kStageTokens), each = ceil_div(stages, shares);
    const int end = (share + 1) * each;
    return {job, tile / across * kGradientTile, tile % across * kGradientTile, share * each,
            end < stages ? end : stages};
  }
};

// ldmatrix transposes pairs of bytes. So a lane gets two neighbouring columns of two tokens in each
// word, and two words give it four tokens of each column. The columns are its two rows of operand
// A.
//
// The second half of a quad takes its pairs of tokens the other way round, so that the eight rows
// of each matrix cover all banks.
TILEFORMER_HOST_DEVICE bool swaps_pairs(unsigned lane) { return lane % 4 >= 2; }

// The token, among 32, whose address a lane gives.
TILEFORMER_HOST_DEVICE int token_to_load(unsigned lane) {
  const unsigned matrix = lane / 8, taker = lane % 8 / 2;
  return static_cast<int>(matrix / 2 * 16 + taker * 4 + (matrix % 2 ^ swaps_pairs(taker)) * 2 +
                          lane % 2);
}

// For __byte_perm on those two words: the second column, or the first if they are shifted up a
// byte.
TILEFORMER_HOST_DEVICE unsigned upper_bytes_in_order(unsigned lane) {
  return swaps_pairs(lane) ? 0x3175 : 0x7531;
}

// Where the factors of tokens 4 * four to 4 * four + 3 lie, in fours. A lane's for one wgmma are a
// vector.
TILEFORMER_HOST_DEVICE unsigned factors_place(unsigned four) {
  return four / 8 * 8 + four % 4 * 2 + four / 4 % 2;
}

}  // namespace tileformer::hopper
