// Which lane holds which element, checked against CuTe's description of the instruction.
#include <cute/tensor.hpp>

#include "built_tiles.h"

namespace tileformer::portable {
namespace {

using Atom = cute::SM80_16x8x16_F32BF16BF16F32_TN;
using AtomTraits = cute::MMA_Traits<Atom>;

// CuTe's layouts map (lane, value) to a column-major index into the atom's 16 rows.
constexpr int kAtomRows = 16;

TEST(Fragments, AccumulatorsMatchTheAtom) {
  for_each_traits([]<class Traits>(Traits) {
    typename Traits::Scores scores;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      scores.for_each([&](int i, int j, float& element) {
        element = static_cast<float>(1000 * fragment_row(lane, i) + fragment_column(lane, j));
      });
      for (int m = 0; m < Traits::kWarpRows / 16; ++m) {
        for (int n = 0; n < Traits::kStep / 8; ++n) {
          for (int value = 0; value < 4; ++value) {
            const int index = AtomTraits::CLayout{}(lane, value);
            ASSERT_EQ(scores.atom(m, n, value),
                      1000 * (16 * m + index % kAtomRows) + 8 * n + index / kAtomRows);
          }
        }
      }
    }
  });
}

TEST(Fragments, AnAccumulatorFeedsOperandAInPlace) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    OperandSlice<32> a{};
    for (int i = 0; i < 4; ++i) {
      for (int pair = 0; pair < 2; ++pair) {
        a.pairs[i][pair] = 1000 * fragment_row(lane, i) + fragment_column(lane, 2 * pair);
      }
    }
    for (int m = 0; m < 2; ++m) {
      for (int word = 0; word < 4; ++word) {
        const int index = AtomTraits::ALayout{}(lane, 2 * word);
        ASSERT_EQ(a.atom(m, word), 1000 * (16 * m + index % kAtomRows) + index / kAtomRows);
      }
    }
  }
}

// ldmatrix gives lane l the pair of columns l % 4 in row l / 4 of each 8 x 8 matrix.
TEST(Fragments, LdmatrixOrdersFeedOperandB) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int index = AtomTraits::BLayout{}(lane, 2 * (matrix % 2));
      const int n = 8 * (matrix / 2) + index % 8;
      const int k = index / 8;
      const TileCoordinate plain = matrices_across_first(8 * matrix + lane / 4);
      EXPECT_EQ(plain.row, n);
      EXPECT_EQ(plain.column + lane % 4 * 2, k);
      const TileCoordinate transposed = matrices_down_first(8 * matrix + lane % 4 * 2);
      EXPECT_EQ(transposed.row, k);
      EXPECT_EQ(transposed.column + lane / 4, n);
    }
  }
}

TEST(Fragments, HaveTheSizesOfCutesPartition) {
  using cute::_2;
  using cute::Shape;
  const auto mma = cute::make_tiled_mma(Atom{}, cute::Layout<Shape<cute::Int<kWarps>>>{});
  const Shape<cute::_128, cute::_32> tile;
  EXPECT_TRUE(cute::partition_shape_A(mma, tile) == (Shape<Shape<_2, _2, _2>, _2, _2>{}));
  EXPECT_TRUE(cute::partition_shape_B(mma, tile) == (Shape<Shape<_2, _2>, cute::_16, _2>{}));
  for_each_traits([&]<class Traits>(Traits) {
    const Shape<cute::Int<Traits::kRows>, cute::Int<Traits::kStep>> scores;
    EXPECT_EQ(cute::size(cute::partition_shape_C(mma, scores)),
              sizeof(typename Traits::Scores) / sizeof(float));
  });
}

template <class Traits>
void expect_lanes_find_their_dropout_bits(const Dropout& dropout) {
  constexpr int kFirstQuery = 1000;
  constexpr int kFirstKey = 3 * (Traits::kTransposed ? Traits::kRows : Traits::kStep);
  typename Traits::KeepBits bits{};
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    bits.template draw<kThreads>(thread, dropout, dropout.key(), kFirstQuery, kFirstKey);
  }
  for (int thread = 0; thread < kThreads; ++thread) {
    const int lane = thread % kWarpSize;
    const int warp_row = thread / kWarpSize * Traits::kWarpRows;
    typename Traits::Scores().for_each([&](int i, int j, float&) {
      const int row = warp_row + fragment_row(lane, i);
      const int column = fragment_column(lane, j);
      const int query = kFirstQuery + (Traits::kTransposed ? column : row);
      const int key = kFirstKey + (Traits::kTransposed ? row : column);
      const bool kept = (dropout.keep_word(dropout.key(), query, key / 32) >> key % 32 & 1) != 0;
      ASSERT_EQ(kept, Traits::kTransposed ? bits.keeps_transposed(warp_row, lane, i, j)
                                          : bits.keeps(warp_row, lane, i, j));
    });
  }
}

TEST(Fragments, EveryPassSeesTheSameDropoutMask) {
  const uint64_t seed = 42;
  const Dropout dropout = Dropout::with_rate(0.5, &seed, DropoutSite::kAttention);
  for_each_traits(
      [&]<class Traits>(Traits) { expect_lanes_find_their_dropout_bits<Traits>(dropout); });
}

}  // namespace
}  // namespace tileformer::portable
