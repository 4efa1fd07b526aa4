// The decode kernel's division of work.
#include <gtest/gtest.h>

#include <vector>

#include "kernels/decode/plan.h"

namespace tileformer::decode {
namespace {

constexpr Gpu kGpu{132, 4};

template <class Check>
void for_each_plan(Check check) {
  for (const KernelShape shape : {KernelShape{32, 8, 4}, {32, 16, 4}, {16, 8, 2}}) {
    for (const int kv_heads : {1, 2, 3, 4, 6}) {
      for (const auto& [ratio, new_tokens] : {std::pair{1, 1}, {7, 1}, {7, 3}, {4, 8}, {71, 2}}) {
        for (const int capacity : {0, 33, 5000}) {
          const Problem problem{2, capacity, kv_heads, ratio, new_tokens, kv_heads != 2};
          check(problem, make_plan(problem, shape, kGpu));
        }
      }
    }
  }
}

TEST(DecodePlan, EachSplitOfEachOutputRowHasOneBlock) {
  for_each_plan([](const Problem& problem, const Plan& plan) {
    ASSERT_LE(plan.block_warps(), kBlockWarps);
    std::vector<int> writers(problem.output_rows() * plan.splits);
    for (unsigned block = 0; block < plan.blocks(problem); ++block) {
      const BlockWork work = plan.work(block);
      const int end = std::min(work.first_row + plan.team_rows, problem.query_rows());
      for (int head = work.first_head; head < work.first_head + plan.block_heads; ++head) {
        for (int row = work.first_row; row < end; ++row) {
          const int64_t output = problem.output_row(work.sequence, head, row);
          const int heads = problem.kv_heads * problem.head_ratio;
          ASSERT_EQ(output % heads / problem.head_ratio, head);
          ASSERT_EQ(output / heads, work.sequence * problem.new_tokens + problem.new_token(row));
          ++writers.at(output * plan.splits + work.split);
        }
      }
    }
    ASSERT_EQ(writers, std::vector<int>(writers.size(), 1));
  });
}

TEST(DecodePlan, TheUsedSplitsCoverEveryLengthInOrder) {
  for_each_plan([](const Problem& problem, const Plan& plan) {
    for (int all = 0; all <= ceil_div(problem.capacity, plan.tile_tokens); ++all) {
      int next = 0;
      for (int split = 0; split < plan.splits; ++split) {
        const TileRange tiles = plan.tiles(all, split);
        ASSERT_EQ(tiles.first < tiles.end, split < plan.used_splits(all));
        if (tiles.first >= tiles.end) continue;
        ASSERT_EQ(tiles.first, next);
        next = tiles.end;
      }
      ASSERT_EQ(next, all);
    }
  });
}

TEST(DecodePlan, AWindowsTilesHoldEveryKeyThatIsSeenAndFitInARing) {
  constexpr int kTile = 16, kRing = 96;
  for (const int window : {1, 16, 17, 90}) {
    for (const int new_tokens : {1, 7}) {
      const Problem problem{1, kRing, 1, 2, new_tokens, false, window, true};
      for (int length = new_tokens; length < 4 * kRing; ++length) {
        const int first = problem.first_key(length) / kTile,
                  count = problem.tile_count(length, kTile);
        ASSERT_EQ(first, std::max(length - new_tokens + 1 - window, 0) / kTile);
        ASSERT_EQ(first + count, ceil_div(length, kTile));
        ASSERT_LT(first * kTile % kRing + (count - 1) * kTile, 2 * kRing);
      }
    }
  }
}

TEST(DecodePlan, OneLongSequenceFillsTheGpu) {
  const Problem problem{1, 1 << 20, 1, 8, 1, false};
  const Plan plan = make_plan(problem, {32, 8, 4}, kGpu);
  EXPECT_GT(plan.blocks(problem), kGpu.multiprocessors);
  EXPECT_LE(plan.blocks(problem), kGpu.multiprocessors * kGpu.resident_blocks);
}

}  // namespace
}  // namespace tileformer::decode
