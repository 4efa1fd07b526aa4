// The limits that kernels derive from a band, against its definition.
#include <gtest/gtest.h>

#include "common/score_mask.h"

namespace tileformer {
namespace {

struct Case {
  Band band;
  int queries;
  int keys;

  bool sees(int query, int key) const {
    const int64_t ahead = key - query - (band.aligns_last ? keys - queries : 0);
    return ahead >= -int64_t{band.left} && ahead <= band.right;
  }
};

template <class Visit>
void for_each_case(Visit visit) {
  for (const int left : {0, 2, 9, Band::kUnbounded})
    for (const int right : {0, 3, Band::kUnbounded})
      for (const bool aligns_last : {false, true})
        for (const int queries : {0, 1, 6, 11})
          for (const int keys : {0, 1, 6, 11})
            visit(Case{{left, right, aligns_last}, queries, keys});
}

bool holds(Span span, int index) { return index >= span.begin && index < span.end; }

TEST(Band, ARowsSpanIsWhatItSees) {
  for_each_case([](const Case& c) {
    const BandLimits limits(c.band, c.queries, c.keys);
    for (int query = 0; query < c.queries; ++query) {
      EXPECT_LE(limits.end_key(query + 1), c.keys);
      for (int key = 0; key < c.keys; ++key) {
        EXPECT_EQ(holds(limits.keys_of({query, query + 1}), key), c.sees(query, key));
        EXPECT_EQ(holds(limits.queries_of({key, key + 1}), query), c.sees(query, key));
      }
    }
  });
}

TEST(Band, NoVisibleScoreIsSkippedAndNoHiddenOneIsCovered) {
  constexpr int kTile = 4;
  for_each_case([](const Case& c) {
    const BandLimits limits(c.band, c.queries, c.keys);
    for (int query = 0; query < c.queries; ++query) {
      for (int key = 0; key < c.keys; ++key) {
        const Span queries{query / kTile * kTile, query / kTile * kTile + kTile};
        const Span keys{key / kTile * kTile, key / kTile * kTile + kTile};
        EXPECT_TRUE(c.sees(query, key) ? limits.reaches(queries, keys)
                                       : !limits.covers(queries, keys));
      }
    }
  });
}

}  // namespace
}  // namespace tileformer
