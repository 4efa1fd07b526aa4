// The decode kernel's tiles: copies, banks, and fragments against CuTe's description of the atom.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>
#include <map>
#include <set>
#include <vector>

#include "common/shared_tile.cuh"
#include "kernels/decode/tiles.h"

namespace tileformer::decode {
namespace {

using AtomTraits = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
constexpr int kUnwritten = -2;
constexpr int kZero = -1;

// CuTe's layouts map (lane, value) to a column-major index.
TileCoordinate in_atom(int index, int rows = 16) { return {index % rows, index / rows}; }

struct Placement {
  int skew;
  int stride;
};

// Calls `check(tile, placement)` for every tile that is built, wherever its rows may lie.
template <int kSize, int kGroups, class Check>
void for_each_placement(Check check) {
  constexpr RowFormat kFormat{kSize, kGroups};
  using Tile =
      std::conditional_t<kGroups == 0, HalfTile<kSize>, Int4Tile<kSize, kGroups + !kGroups>>;
  const int row = kFormat.bytes(), unit = kFormat.alignment();
  for (int skew = 0; skew < kVectorBytes; skew += unit) {
    for (const int stride : {row, row + unit, row + 2 * unit, 2 * row, 3 * row, 8 * row}) {
      SCOPED_TRACE(testing::Message() << "size " << kSize << ", groups " << kGroups << ", skew "
                                      << skew << ", stride " << stride);
      check(Tile{}, Placement{skew, stride});
    }
  }
}

template <int... kGroups, class Check>
void for_each_tile(Check check) {
  (for_each_placement<64, kGroups>(check), ...);
  (for_each_placement<128, kGroups>(check), ...);
  (for_each_placement<256, kGroups>(check), ...);
}

// Shared memory after a copy of `tokens` rows; each byte is the address that it came from.
template <class Tile>
std::vector<int> copied_in(Placement at, int tokens = Tile::kTokens) {
  std::vector<int> shared(Tile::kBytes, kUnwritten);
  const int end = end_of_rows<Tile>(tokens, at.skew, at.stride);
  for (int index = 0; index < Tile::kCopySteps * kWarpSize; ++index) {
    const int lane = index % kWarpSize, step = index / kWarpSize;
    const ChunkCopy chunk = Tile::chunk(lane, step, at.skew, at.stride);
    EXPECT_EQ((chunk.source | chunk.target) % kVectorBytes, 0);
    for (int i = 0; chunk.wanted && i < kVectorBytes; ++i) {
      EXPECT_EQ(shared.at(chunk.target + i), kUnwritten);
      shared.at(chunk.target + i) = i < bytes_before(end, chunk.source) ? chunk.source + i : kZero;
    }
  }
  return shared;
}

template <class Tile>
int row_start(Placement at, int quad, int slot) {
  if constexpr (requires { Tile::kRunPitch; }) {
    return quad * Tile::kRunPitch + Tile::row_in_run(slot, at.skew, at.stride);
  } else {
    return Tile::token(quad, slot) * Tile::kRowPitch;
  }
}

// Whether `lanes` accesses of `bytes` each are aligned, and need no two words of one bank.
template <class Address>
bool conflict_free(int first_lane, int lanes, int bytes, Address address) {
  std::map<int, int> word_in_bank;
  for (int lane = first_lane; lane < first_lane + lanes; ++lane) {
    if (address(lane) % bytes != 0) return false;
    for (int word = address(lane) / 4; word * 4 < address(lane) + bytes; ++word) {
      if (word_in_bank.try_emplace(word % 32, word).first->second != word) return false;
    }
  }
  return true;
}

TEST(DecodeCopy, BringsEachRowAndZerosForTheRestForEveryRemainder) {
  for_each_tile<0, 1, 2, 4>([]<class Tile>(Tile, Placement at) {
    for (int tokens = 1; tokens <= Tile::kTokens; ++tokens) {
      const std::vector<int> shared = copied_in<Tile>(at, tokens);
      ASSERT_EQ(*std::max_element(shared.begin(), shared.end()) + 1,
                at.skew + (tokens - 1) * at.stride + Tile::kRowBytes);
      for (int i = 0; i < Tile::kTokens; ++i) {
        const int token = Tile::token(i % 8, i / 8), start = row_start<Tile>(at, i % 8, i / 8);
        for (int byte = 0; byte < Tile::kRowBytes; ++byte) {
          ASSERT_EQ(shared.at(start + byte),
                    token < tokens ? at.skew + token * at.stride + byte : kZero);
        }
      }
    }
  });
}

TEST(DecodeCopy, FetchesNoChunkWithoutAByteOfItsRows) {
  for_each_tile<0, 1, 2, 4>([]<class Tile>(Tile, Placement at) {
    std::set<int> needed, fetched;
    for (int i = 0; i < Tile::kTokens * Tile::kRowBytes; ++i) {
      needed.insert((at.skew + i / Tile::kRowBytes * at.stride + i % Tile::kRowBytes) /
                    kVectorBytes);
    }
    for (int i = 0; i < Tile::kCopySteps * kWarpSize; ++i) {
      const ChunkCopy chunk = Tile::chunk(i % kWarpSize, i / kWarpSize, at.skew, at.stride);
      if (chunk.wanted) fetched.insert(chunk.source / kVectorBytes);
    }
    ASSERT_EQ(fetched, needed);
  });
}

TEST(DecodeBanks, Int4ReadsHaveNoConflicts) {
  for_each_tile<1, 2, 4>([]<class Tile>(Tile, Placement at) {
    for (int slot = 0; slot < Tile::kSlots; ++slot) {
      const auto codes = [&](int quad) { return row_start<Tile>(at, quad, slot) + Tile::kCodesAt; };
      ASSERT_TRUE(conflict_free(0, kWarpSize, Tile::kCodesAt,
                                [&](int lane) { return row_start<Tile>(at, lane / 4, slot); }));
      for (int atom = 0; atom < Tile::kSize / 16; atom += Tile::kKeyPiece / 2) {
        ASSERT_TRUE(conflict_free(0, kWarpSize, Tile::kKeyPiece, [&](int lane) {
          return codes(lane / 4) + Tile::key_byte(lane % 4, atom, 0);
        }));
      }
      for (int atom = 0; atom < Tile::kSize / 16; atom += Tile::kValuePiece) {
        for (const int second : {0, 1}) {
          ASSERT_TRUE(conflict_free(0, kWarpSize, Tile::kValuePiece, [&](int lane) {
            return codes(2 * (lane % 4) + second) + Tile::value_byte(lane / 4, atom);
          }));
        }
      }
    }
  });
}

TEST(DecodeBanks, LdmatrixHasNoConflicts) {
  for_each_tile<0>([]<class Tile>(Tile, Placement) {
    for (int atom = 0; atom < Tile::kSize / 16; ++atom) {
      for (int first = 0; first < kWarpSize; first += 8) {
        for (const auto matrices : {Tile::key_matrices, Tile::value_matrices}) {
          ASSERT_TRUE(conflict_free(first, 8, kVectorBytes,
                                    [&](int lane) { return matrices(lane, atom); }));
        }
      }
    }
  });
}

// So a lane's scores, transposed 8 x 8, are operand B with a slot's tokens along K in quad order.
TEST(DecodeFragments, ScoresLieBySlotAndTransposeIntoOperandB) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const TileCoordinate score = in_atom(AtomTraits::CLayout{}(lane, value));
      EXPECT_EQ(score.row, lane / 4 + 8 * (value / 2));
      EXPECT_EQ(score.column, fragment_column(lane, value % 2));
      // movmatrix gives this lane's element the one at the mirrored place.
      const int holder = 4 * (2 * (lane % 4) + value % 2) + lane / 8;
      const TileCoordinate held =
          in_atom(AtomTraits::CLayout{}(holder, value / 2 * 2 + lane / 4 % 2));
      const TileCoordinate wanted = in_atom(AtomTraits::BLayout{}(lane, value), 8);
      EXPECT_EQ(held.column, wanted.row);
      EXPECT_EQ(held.row, wanted.column);
    }
  }
}

TEST(DecodeFragments, KeyCodesMeetTheirQueryElementsOnceAndWithinOneGroup) {
  for_each_tile<1, 2, 4>([]<class Tile>(Tile, Placement) {
    std::multiset<int> seen;
    for (int atom = 0; atom < Tile::kSize / 16; ++atom) {
      std::map<int, int> query_element;  // by K
      for (int i = 0; i < 16; ++i) {
        const int place = i / 4, value = i % 4;
        const int element = 2 * Tile::key_byte(place, atom, value % 2) + value / 2;
        query_element[in_atom(AtomTraits::BLayout{}(place, value), 8).column] = element;
        ASSERT_EQ(element / (Tile::kSize / Tile::kGroups), Tile::group_of(atom));
        seen.insert(element);
      }
      for (int i = 0; i < 8 * kWarpSize; ++i) {  // registers: low, low, high and high nibbles
        const int lane = i / 8, word = i % 8 / 2, second = i % 2;
        const TileCoordinate at = in_atom(AtomTraits::ALayout{}(lane, i % 8));
        ASSERT_EQ(at.row, lane / 4 + 8 * (word % 2));
        ASSERT_EQ(query_element.at(at.column),
                  2 * Tile::key_byte(lane % 4, atom, second) + word / 2);
      }
    }
    for (int element = 0; element < Tile::kSize; ++element) ASSERT_EQ(seen.count(element), 1);
  });
}

TEST(DecodeFragments, ValueCodesMeetTheirWeightsAndLandOnTheirElements) {
  for_each_tile<1, 2, 4>([]<class Tile>(Tile, Placement) {
    std::set<int> seen;
    for (int atom = 0; atom < Tile::kSize / 16; ++atom) {
      for (int i = 0; i < 8 * kWarpSize; ++i) {  // registers: low, high, low and high nibbles
        const int lane = i / 8, word = i % 8 / 2, run = 2 * (lane % 4) + i % 2;
        const TileCoordinate at = in_atom(AtomTraits::ALayout{}(lane, i % 8));
        const int element = 2 * Tile::value_byte(lane / 4, atom) + word % 2;
        ASSERT_EQ(Tile::token(run, word / 2), Tile::token(at.column % 8, at.column / 8));
        ASSERT_EQ(element, Tile::sum_element(at.row % 8, atom, at.row / 8));
        ASSERT_EQ(element / (Tile::kSize / Tile::kGroups), Tile::group_of(atom));
        seen.insert(element);
      }
    }
    ASSERT_EQ(seen.size(), Tile::kSize);
  });
}

// ldmatrix gives lane l the pair of columns l % 4 in row l / 4 of each matrix, or its transpose.
TEST(DecodeFragments, LdmatrixFeedsOperandA) {
  for_each_tile<0>([]<class Tile>(Tile, Placement placement) {
    const std::vector<int> shared = copied_in<Tile>(placement);
    const auto address = [&](int quad, int slot, int element) {
      return Tile::token(quad, slot) * placement.stride + 2 * element;
    };
    for (int atom = 0; atom < Tile::kSize / 16; ++atom) {
      for (int i = 0; i < 8 * kWarpSize; ++i) {
        const int lane = i / 8, matrix = i % 8 / 2, row = lane / 4, column = 2 * (lane % 4) + i % 2;
        const TileCoordinate at = in_atom(AtomTraits::ALayout{}(lane, i % 8));
        ASSERT_EQ(shared.at(Tile::key_matrices(8 * matrix + row, atom) + 2 * column),
                  address(at.row % 8, at.row / 8, 16 * atom + at.column));
        const int element = Tile::sum_element(at.row % 8, atom, at.row / 8);
        ASSERT_EQ(shared.at(Tile::value_matrices(8 * matrix + column, atom) + 2 * row),
                  address(at.column % 8, at.column / 8, element));
      }
    }
  });
}

}  // namespace
}  // namespace tileformer::decode
