// The row kernels' division of a matrix.
#include "common/row_teams.h"

#include <gtest/gtest.h>

#include <vector>

namespace tileformer {
namespace {

template <int kRows>
std::vector<int> visits(int64_t rows, int64_t width, bool interleaves) {
  const RowTeams shape = RowTeams::across(width);
  std::vector<int> counts(rows * width);
  for (int64_t step = 0; step < shape.steps(rows, kRows); ++step) {
    for (int64_t chunk = 0; chunk < ceil_div(width, shape.columns()); ++chunk) {
      for (int thread = 0; thread < shape.threads(); ++thread) {
        const auto place =
            PackPlace<kRows>::of(shape, thread / shape.team_size, thread % shape.team_size, step,
                                 chunk, rows, width, interleaves);
        for (int r = 0; r < kRows; ++r) {
          for (int i = 0; i < place.count(r); ++i)
            ++counts.at(place.offset(r, width) + int64_t{i} * place.stride);
        }
      }
    }
  }
  return counts;
}

TEST(RowTeams, TouchEachElementOnce) {
  for (int64_t width = 1; width < 9000; width += 1 + width / 16) {
    const RowTeams shape = RowTeams::across(width);
    ASSERT_EQ(shape.threads() % kWarpSize, 0);
    ASSERT_LE(shape.threads(), kLargestTeam);
    for (const int64_t rows : {1, 5, 16, 67}) {
      const std::vector<int> once(rows * width, 1);
      for (const bool interleaves : {false, true}) {
        ASSERT_EQ(visits<2>(rows, width, interleaves), once) << rows << " x " << width;
        ASSERT_EQ(visits<4>(rows, width, interleaves), once) << rows << " x " << width;
      }
    }
  }
}

}  // namespace
}  // namespace tileformer
