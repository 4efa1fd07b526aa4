// The float32 attention kernels' tiles, and a warp's two kinds of product replayed on integers with
// CuTe's description of the TF32 atom.
#include <cute/tensor.hpp>

#include <array>
#include <map>

#include "built_tiles.h"
#include "kernels/attention/portable/float32/traits.cuh"

namespace tileformer::portable::float32 {
namespace {

using AtomTraits = cute::MMA_Traits<cute::SM80_16x8x8_F32TF32TF32F32_TN>;

template <const auto& kShapes, class Visit>
void for_each_index(Visit visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (visit(std::integral_constant<size_t, kIndex>{}), ...);
  }
  (std::make_index_sequence<kShapes.size()>{});
}

// Calls `visit(tile, result)` for each pair that a product is built with.
template <class Visit>
void for_each_product(Visit visit) {
  const auto visit_named = [&]<class Tile, class Result>(Tile tile, Result result) {
    SCOPED_TRACE(testing::Message() << Result::kColumns << " of " << Tile::kColumns << " columns");
    visit(tile, result);
  };
  for_each_index<kForwardShapes>([&](auto index) {
    using Traits = ForwardTraits<index.value>;
    visit_named(typename Traits::Tile{}, typename Traits::Result{});
  });
  for_each_index<kBackwardShapes>([&](auto index) {
    using Traits = BackwardTraits<index.value>;
    visit_named(typename Traits::Tile{}, typename Traits::Result{});
    visit_named(typename Traits::Tile{}, typename Traits::GradQuery{});
    visit_named(typename Traits::ScoreTile{}, Accumulator<kAtomRows, kAtomRows>{});
  });
}

// Accesses of `width` floats a lane are served 32 floats at a time.
template <class OffsetOf>
void expect_no_conflict(int width, OffsetOf offset_of) {
  for (int first = 0; first < kWarpSize; first += kBanks / width) {
    std::vector<int> halves;
    for (int lane = first; lane < first + kBanks / width; ++lane) {
      ASSERT_EQ(offset_of(lane) % width, 0);
      halves.push_back(2 * offset_of(lane));
    }
    EXPECT_TRUE(conflict_free(halves, 2 * width));
  }
}

constexpr int label(int row, int column) { return 1000 * row + column; }

// 32 rows as the copies leave them, with each element holding its label.
template <class Tile>
std::vector<int> copied_tile() {
  std::vector<int> tile(32 * Tile::kColumns, -1);
  for (int row = 0; row < 32; row += RowBand<Tile>::kRows) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      RowBand<Tile>::for_each_vector(lane, [&](TileCoordinate at, int offset) {
        for (int e = 0; e < kVectorFloats; ++e) {
          int& element = tile.at(row * Tile::kColumns + offset + e);
          EXPECT_EQ(element, -1);
          element = label(row + at.row, at.column + e);
        }
      });
    }
  }
  return tile;
}

TEST(FloatTile, CopiesFillItOnceAndAgreeWithItsOffsets) {
  for_each_product([]<class Tile>(Tile, auto) {
    const std::vector<int> tile = copied_tile<Tile>();
    for (int row = 0; row < 32; ++row) {
      for (int column = 0; column < Tile::kColumns; ++column) {
        ASSERT_EQ(tile.at(Tile::offset({0, column}, {row, 0})), label(row, column));
      }
    }
  });
}

TEST(FloatTile, NoAccessHasABankConflict) {
  for_each_product([]<class Tile, class Result>(Tile, Result) {
    std::map<int, std::array<int, kWarpSize>> copies;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      int index = 0;
      RowBand<Tile>::for_each_vector(lane,
                                     [&](auto, int offset) { copies[index++][lane] = offset; });
    }
    for (const auto& copy : copies) {
      expect_no_conflict(kVectorFloats, [&](int lane) { return copy.second[lane]; });
    }
    using Across = Runs<Tile::kColumns>;
    for (int column = 0; column < Tile::kColumns; column += Across::kSpan) {
      expect_no_conflict(Across::kLength, [&](int lane) {
        return Tile::offset({8, column}, Across::first(lane));
      });
    }
    using Down = SummedRows<Result::kColumns>;
    for (int column = 0; column < Tile::kColumns; column += Down::kSpan) {
      for (const int j : {0, 1}) {
        expect_no_conflict(Down::kAtoms, [&](int lane) {
          return Tile::offset({8, column}, Down::first(lane, j));
        });
      }
    }
  });
  for (const int column : {0, 8}) {  // the scores' gradient, as it is written
    expect_no_conflict(2, [&](int lane) {
      return BackwardTraits<0>::ScoreTile::offset(
          {0, column}, {fragment_row(lane, 0), fragment_column(lane, 0)});
    });
  }
}

// The labels that the atom multiplies, given `a(lane, i, k)` and `b(lane, k)` for k of 0 and 1.
// Calls `expect(lane, i, side, left, right)` for each term of each of a lane's results.
template <class A, class B, class Expect>
void replay_atom(A a, B b, Expect expect) {
  std::array<int, size_t{16} * 8> left{};
  std::array<int, size_t{8} * 8> right{};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < 4; ++value) {
      left.at(AtomTraits::ALayout{}(lane, value)) = a(lane, value % 2, value / 2);
    }
    for (int k = 0; k < 2; ++k) right.at(AtomTraits::BLayout{}(lane, k)) = b(lane, k);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const int index = AtomTraits::CLayout{}(lane, value);
      for (int k = 0; k < 8; ++k) {
        expect(lane, value / 2, value % 2, left.at(index % 16 + 16 * k),
               right.at(index / 16 + 8 * k));
      }
    }
  }
}

TEST(FloatProducts, SummedColumnsMeetTheirOwn) {
  for_each_product([]<class Tile>(Tile, auto) {
    using Own = Runs<Tile::kColumns>;
    const std::vector<int> tile = copied_tile<Tile>();
    std::multiset<int> summed;
    for (int column = 0; column < Tile::kColumns; column += Own::kSpan) {
      for (int first = 0; first < Own::kLength; first += 2) {
        const auto read = [&](int lane, int line, int k) {
          return tile.at(Tile::offset({8 * line, column}, Own::first(lane)) + first + k);
        };
        replay_atom(
            read, [&](int lane, int k) { return read(lane, 3, k); },
            [&](int lane, int i, int side, int left, int right) {
              const int k = left % label(1, 0);
              ASSERT_EQ(left, label(fragment_row(lane, i), k));
              ASSERT_EQ(right, label(24 + fragment_column(lane, side), k));
              if (lane + i + side == 0) summed.insert(k);
            });
      }
    }
    for (int k = 0; k < Tile::kColumns; ++k) EXPECT_EQ(summed.count(k), 1);
  });
}

TEST(FloatProducts, AnAccumulatorMeetsSummedRowsAndGivesRuns) {
  for_each_product([]<class Tile, class Result>(Tile, Result) {
    using Own = SummedRows<Result::kColumns>;
    using Out = Runs<Result::kColumns>;
    const std::vector<int> tile = copied_tile<Tile>();
    for (int first = 0; first < Tile::kColumns; first += Result::kColumns) {
      for (int atom = 0; atom < Result::kColumns / 8; ++atom) {
        const TileCoordinate base{8, first + atom / Own::kAtoms * Own::kSpan};
        replay_atom(
            [](int lane, int i, int k) {
              return label(fragment_row(lane, i), fragment_column(lane, 2 + k));
            },
            [&](int lane, int k) {
              return tile.at(Tile::offset(base, Own::first(lane, k)) + atom % Own::kAtoms);
            },
            [&](int lane, int i, int side, int left, int right) {
              const int k = left % label(1, 0);
              const int slot = Own::slot(atom, side);
              const int column = slot / Out::kLength * Out::kSpan + slot % Out::kLength;
              ASSERT_EQ(left, label(fragment_row(lane, i), k));
              ASSERT_EQ(right, label(k, first + Out::first(lane).column + column));
            });
      }
    }
  });
}

TEST(FloatTiling, CoversEveryLengthWithNoEmptyTile) {
  const auto check = [](const TileShape& shape) {
    for (int length = 1; length < 5000; ++length) {
      const auto [tiles, warps] = Tiling::of(shape, length);
      const int rows = warps * shape.warp_rows;
      ASSERT_LE(warps, shape.most_warps);
      ASSERT_EQ(ceil_div(length, rows), tiles);
      ASSERT_TRUE(tiles == 1 ? rows - length < shape.warp_rows : rows % kKeepWordBits == 0);
    }
  };
  std::ranges::for_each(kForwardShapes, check);
  std::ranges::for_each(kBackwardShapes, check);
}

}  // namespace
}  // namespace tileformer::portable::float32
