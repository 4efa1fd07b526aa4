// The orders in which resident blocks take their tiles.
#include "kernels/attention/hopper/work_order.h"

#include <gtest/gtest.h>

#include <limits>
#include <set>
#include <utility>

#include "kernels/gemm/hopper/tiles.cuh"

namespace tileformer::hopper {
namespace {

void expect_each_item_once(const WorkOrder& order) {
  std::set<std::pair<int, int>> seen;
  for (int index = 0; index < order.size(); ++index) {
    const WorkItem item = order.item(index);
    ASSERT_TRUE(item.head >= 0 && item.head < order.heads);
    ASSERT_TRUE(item.tile >= 0 && item.tile < order.tiles.value());
    ASSERT_TRUE(seen.emplace(item.head, item.tile).second);
  }
}

TEST(Divisor, IsExactBesideEveryKindOfMultiple) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 64, 132, 641, 65537, (1 << 30) + 1, kLargest}) {
    const Divisor divisor(value);
    const int last = kLargest / value * value;
    for (const int dividend : {0, 1, value - 1, value, last - 1, last, kLargest}) {
      EXPECT_EQ(divisor.quotient(dividend), dividend / value);
      EXPECT_EQ(divisor.remainder(dividend), dividend % value);
    }
  }
}

TEST(WorkOrder, GivesEachTileOfEachHeadOnce) {
  int counter = 0;
  for (const int heads : {1, 2, 7, 32, 133, 400}) {
    for (const int tiles : {1, 2, 3, 11, 43}) {
      for (const int64_t bytes_a_head : {1 << 10, 5 << 20, 1 << 30}) {
        expect_each_item_once(WorkOrder::of(heads, tiles, 132, nullptr, bytes_a_head));
        expect_each_item_once(WorkOrder::of(heads, tiles, 132, &counter, bytes_a_head));
      }
    }
  }
}

void expect_each_tile_once(int m, int n, int k) {
  const TileOrder order = TileOrder::of(m, n, k);
  std::set<std::pair<int, int>> inside;
  for (int index = 0; index < order.size(); ++index) {
    for (int rank = 0; rank < kClusterSize; ++rank) {
      const TileCoordinate corner = order.corner(index, rank);
      ASSERT_EQ(corner.column, order.corner(index, 0).column);
      ASSERT_LT(corner.column, n);
      ASSERT_TRUE(corner.row >= m || inside.emplace(corner.row, corner.column).second);
    }
  }
  ASSERT_EQ(inside.size(), ceil_div(m, kGemmTileRows) * ceil_div(n, kGemmTileColumns));
}

TEST(TileOrder, CoversTheProductOnceInClustersThatShareTheirColumns) {
  for (const int m : {1, 128, 129, 257, 5000}) {
    for (const int n : {8, 256, 264, 3072, 11008}) {
      for (const int k : {8, 768, 4096, 65536}) expect_each_tile_once(m, n, k);
    }
  }
}

}  // namespace
}  // namespace tileformer::hopper
