// The head transforms' index arithmetic, against five nested loops.
#include "kernels/transform/head_layout.h"

#include <gtest/gtest.h>

#include <vector>

namespace tileformer {
namespace {

// For each offset by head, the offset by token that belongs there.
std::vector<int64_t> by_definition(const HeadLayout& l) {
  std::vector<int64_t> sources;
  for (int64_t part = 0; part < l.parts; ++part) {
    for (int64_t batch = 0; batch < l.batch; ++batch) {
      for (int64_t head = 0; head < l.heads; ++head) {
        for (int64_t position = 0; position < l.length; ++position) {
          for (int64_t feature = 0; feature < l.head_size; ++feature) {
            sources.push_back(batch * l.batch_stride + position * l.position_stride +
                              (part * l.heads + head) * l.head_size + feature);
          }
        }
      }
    }
  }
  return sources;
}

void expect_each_element_moves_once(const HeadLayout& layout, int run) {
  const HeadLayout runs = layout.in_runs_of(run);
  std::vector<int64_t> sources(layout.size(), -1);
  for (uint32_t item = 0; item < runs.size(); ++item) {
    const HeadCoordinates at = runs.coordinates(item);
    for (int i = 0; i < run; ++i) {
      int64_t& source = sources.at(runs.offset_by_head(at) * run + i);
      ASSERT_EQ(source, -1);
      source = runs.offset_by_token(at) * run + i;
      ASSERT_EQ(runs.column(at) * run + i,
                source % (layout.parts * layout.heads * layout.head_size));
    }
  }
  ASSERT_EQ(sources, by_definition(layout));
  ASSERT_GE(runs.coordinates(static_cast<uint32_t>(runs.size())).batch, runs.batch);
}

std::vector<HeadLayout> many_layouts() {
  std::vector<HeadLayout> layouts;
  for (const int64_t batch : {1, 2, 3, 5}) {
    for (const int64_t length : {1, 2, 3, 7, 16, 33}) {
      for (const int64_t parts : {1, 2, 3}) {
        for (const int64_t heads : {1, 2, 3, 5, 12}) {
          for (const int64_t size : {1, 3, 4, 8, 12, 24, 64}) {
            const int64_t width = parts * heads * size;
            layouts.push_back({batch, length, parts, heads, size, length * width, width});
            layouts.push_back({batch, length, parts, heads, size, width, batch * width});
          }
        }
      }
    }
  }
  return layouts;
}

TEST(HeadLayout, MovesEachElementOnceOverThousandsOfShapes) {
  const std::vector<HeadLayout> layouts = many_layouts();
  ASSERT_GT(layouts.size(), 5000);
  for (const HeadLayout& layout : layouts) {
    for (const int run : {1, 4, 8}) {
      if (!layout.divides_into_runs_of(run)) continue;
      ASSERT_NO_FATAL_FAILURE(expect_each_element_moves_once(layout, run));
    }
  }
}

TEST(HeadLayout, ReachesTheLastElementBeyondThirtyTwoBits) {
  constexpr int64_t kWidth = int64_t{3} * 16 * 64;
  const HeadLayout layout{4096, 4096, 3, 16, 64, 4096 * kWidth, kWidth};
  const HeadCoordinates last = layout.coordinates(static_cast<uint64_t>(layout.size() - 1));
  EXPECT_EQ(layout.offset_by_token(last), layout.size() - 1);
  EXPECT_EQ(layout.offset_by_head(last), layout.size() - 1);
}

}  // namespace
}  // namespace tileformer
