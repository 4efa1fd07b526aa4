// Who takes which element in the FP8 kernels.
#include <array>
#include <map>

#include "built_tiles.h"
#include "common/fragments.cuh"
#include "tuning/fp8.h"

namespace tileformer::hopper {
namespace {

constexpr int kTokensOfASlice = 32;

using Element = std::pair<int, int>;  // its token and its column

// As the kernel finds it: a slice's is the first one's, moved on by whole rows.
int offset_to_load(int lane, int warp, int slice) {
  return WideTile::Layout{}(token_to_load(lane), warp * kChunk) +
         slice * kTokensOfASlice * WideTile::kColumns;
}

// Transposed, ldmatrix gives a lane pair `lane / 4` of rows `2 * (lane % 4)` and the next.
Element loaded_byte(int lane, int warp, int slice, int matrix, int byte) {
  static const std::map<int, Element> pairs = [] {
    std::map<int, Element> all;
    for (int token = 0; token < WideTile::kRows; ++token) {
      for (int pair = 0; pair < WideTile::kColumns; ++pair)
        all[WideTile::Layout{}(token, pair)] = {token, 2 * pair};
    }
    return all;
  }();
  const int giver = 8 * matrix + 2 * (lane % 4) + byte / 2;
  const auto [token, column] = pairs.at(offset_to_load(giver, warp, slice) + lane / 4);
  return {token, column + byte % 2};
}

// wgmma's operand A has, in word w of a lane, row `lane / 4 + 8 * (w % 2)` and four terms from
// `4 * (lane % 4) + 16 * (w / 2)`. The store takes those two rows for neighbouring columns.
TEST(WideOperand, ALaneGetsTheTokensThatWgmmaExpects) {
  for (int warp = 0; warp < kBlockColumns / 16; ++warp) {
    for (int slice = 0; slice < kStageTokens / kTokensOfASlice; ++slice) {
      for (int place = 0; place < kWarpSize * 16; ++place) {
        const int lane = place / 16, word = place / 4 % 4, byte = place % 4;
        const int shift = 1 - word % 2;
        const int source = static_cast<int>(upper_bytes_in_order(lane) >> 4 * byte & 0xf) - shift;
        ASSERT_LT(source, 8);
        ASSERT_EQ(loaded_byte(lane, warp, slice, word / 2 * 2 + source / 4, source % 4),
                  Element(slice * kTokensOfASlice + word / 2 * 16 + lane % 4 * 4 + byte,
                          warp * 16 + lane / 4 * 2 + word % 2));
      }
    }
  }
}

TEST(WideOperand, LdmatrixIsFreeOfBankConflicts) {
  for (int warp = 0; warp < kBlockColumns / 16; ++warp) {
    for (int first = 0; first < kWarpSize; first += 8) {
      std::vector<int> offsets;
      for (int lane = first; lane < first + 8; ++lane)
        offsets.push_back(offset_to_load(lane, warp, 0));
      ASSERT_TRUE(conflict_free(offsets, kChunk));
    }
  }
}

TEST(WideOperand, ALanesVectorHasTheFactorsOfItsTokens) {
  for (int four = 0; four < kStageTokens / 4; ++four) {
    const int slice = four / 8, half = four / 4 % 2, quad = four % 4;
    ASSERT_EQ(factors_place(four), 2 * (4 * slice + quad) + half);
  }
}

TEST(ColumnScales, ALanesVectorHasThoseOfItsColumns) {
  std::set<unsigned> places;
  for (int quad = 0; quad < 4; ++quad) {
    const unsigned first = column_scale_place(fragment_column(quad, 0));
    ASSERT_EQ(first, 4 * quad);  // so a quad's four vectors lie in different banks
    for (int j = 0; j < kGemmTileColumns / 4; ++j) {
      const unsigned place = column_scale_place(fragment_column(quad, j));
      ASSERT_EQ(place, first + j / 4 * 16 + j % 4);
      places.insert(place);
    }
  }
  ASSERT_EQ(places.size(), kGemmTileColumns);
}

// By job and corner: how many items sum each of a tile's stages.
using Visits = std::map<std::array<int, 3>, std::vector<int>>;

Visits once_each(const WeightGradientParams& p) {
  Visits visits;
  for (int j = 0; j < kMostWeightGradients; ++j) {
    const WeightGradient& job = p.jobs[j];
    for (int wide = 0; wide < job.wide_columns; wide += kGradientTile) {
      for (int narrow = 0; narrow < job.narrow_columns; narrow += kGradientTile)
        visits[{j, wide, narrow}].assign(ceil_div(job.tokens, kStageTokens), 1);
    }
  }
  return visits;
}

void check_items(const WeightGradientParams& p) {
  const auto tile_of = [&](int index) {
    const GradientItem item = GradientItem::of(p, index);
    return std::array{item.job, item.wide_column, item.narrow_column};
  };
  Visits visits;
  for (int index = 0; index < p.tiles.items(); ++index) {
    const GradientItem item = GradientItem::of(p, index);
    std::vector<int>& stages = visits[tile_of(index)];
    stages.resize(ceil_div(p.jobs[item.job].tokens, kStageTokens));
    for (int stage = item.first_stage; stage < item.end_stage; ++stage) ++stages.at(stage);
    // Shares are added up by this stride.
    if (index >= p.tiles.whole + p.tiles.shared) {
      ASSERT_EQ(tile_of(index), tile_of(index - p.tiles.shared));
    }
  }
  ASSERT_EQ(visits.size(), p.tiles.whole + p.tiles.shared);
  ASSERT_EQ(visits, once_each(p));
}

TEST(GradientItems, SumEachStageOfEachTileOnce) {
  std::set<std::pair<bool, bool>> kinds;
  for (const int multiprocessors : {16, 114, 132}) {
    for (const int tokens : {0, 1, 129, 2177, 4100, 131072, 131073, 300000}) {
      for (const int width : {16, 272, 1296}) {
        WeightGradientParams p;
        for (int j = 0; j < kMostWeightGradients; ++j) {
          p.jobs[j] = {j == 2 ? 300 : tokens, width * (1 + j % 3), width};  // 2 is a memory's
          p.tiles = tuning::share_tiles(p.jobs, multiprocessors);
          ASSERT_NO_FATAL_FAILURE(check_items(p)) << tokens << " x " << width << ", job " << j;
          kinds.emplace(p.tiles.whole > 0, p.tiles.shared > 0);
        }
      }
    }
  }
  ASSERT_EQ(kinds.size(), 3);
}

}  // namespace
}  // namespace tileformer::hopper
