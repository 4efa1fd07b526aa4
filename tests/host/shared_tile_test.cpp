// Copies into, and reads out of, every shared-memory tile of the portable kernels.
#include <vector>

#include "built_tiles.h"

namespace tileformer::portable {
namespace {

// Shared memory after a whole tile has been copied in; each element is its row-major index.
template <class Tile>
std::vector<int> copied_in() {
  std::vector<int> shared(Tile::kSize, -1);
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    for_each_chunk<Tile, kThreads>(
        thread, Tile::kRows, Tile::kColumns, [&](TileCoordinate at, int offset, bool) {
          for (int i = 0; i < kChunk; ++i) {
            shared.at(offset + i) = at.row * Tile::kColumns + at.column + i;
          }
        });
  }
  return shared;
}

template <class Tile>
void expect_copy_covers(int rows, int columns) {
  std::vector<int> global_reads(Tile::kSize / kChunk);
  std::vector<int> shared_writes(Tile::kSize / kChunk);
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    for_each_chunk<Tile, kThreads>(
        thread, rows, columns, [&](TileCoordinate at, int offset, bool inside) {
          ++shared_writes.at(offset / kChunk);
          if (inside) ++global_reads.at((at.row * Tile::kColumns + at.column) / kChunk);
        });
  }
  for (int element = 0; element < Tile::kSize; element += kChunk) {
    const bool exists = element / Tile::kColumns < rows && element % Tile::kColumns < columns;
    ASSERT_EQ(global_reads[element / kChunk], exists ? 1 : 0) << rows << " x " << columns;
    ASSERT_EQ(shared_writes[element / kChunk], 1);
  }
}

TEST(TileCopy, TouchesEachElementOnceAndNothingOutside) {
  for_each_tile([]<class Tile>(Tile) {
    for (int rows = 0; rows <= Tile::kRows + 1; ++rows) {
      for (int columns = 0; columns <= Tile::kColumns; columns += kChunk) {
        ASSERT_NO_FATAL_FAILURE(expect_copy_covers<Tile>(rows, columns));
      }
    }
  });
}

TEST(SharedLayout, IsOneToOneAndIsWhatTheCopyWrites) {
  for_each_tile([]<class Tile>(Tile) {
    const std::vector<int> shared = copied_in<Tile>();
    for (int element = 0; element < Tile::kSize; ++element) {
      const int offset =
          typename Tile::Layout{}(element / Tile::kColumns, element % Tile::kColumns);
      ASSERT_EQ(shared.at(offset), element);
    }
  });
}

TEST(SharedLayout, CopiesAreFreeOfBankConflicts) {
  for_each_tile([]<class Tile>(Tile) {
    for (unsigned first = 0; first < kThreads; first += 8) {  // eight lanes are served together
      std::vector<std::vector<int>> by_instruction(Tile::kSize / kChunk);
      for (unsigned thread = first; thread < first + 8; ++thread) {
        int instruction = 0;
        for_each_chunk<Tile, kThreads>(thread, 0, 0, [&](TileCoordinate, int offset, bool) {
          by_instruction[instruction++].push_back(offset);
        });
      }
      for (const auto& offsets : by_instruction) ASSERT_TRUE(conflict_free(offsets, kChunk));
    }
  });
}

template <class Tile>
void expect_ldmatrix_reads_block(const std::vector<int>& shared, TileCoordinate block,
                                 bool down_first) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const int first_row = block.row + 8 * (down_first ? matrix % 2 : matrix / 2);
    const int column = block.column + 8 * (down_first ? matrix / 2 : matrix % 2);
    std::vector<int> offsets;
    for (int row = 0; row < 8; ++row) {
      const unsigned lane = 8 * matrix + row;
      const TileCoordinate within =
          down_first ? matrices_down_first(lane) : matrices_across_first(lane);
      offsets.push_back(Tile::offset(block, within));
      constexpr uint32_t kTileAddress = 3 * 128;
      ASSERT_EQ(Tile::moved(kTileAddress + 2 * Tile::offset({0, 0}, within), block),
                kTileAddress + 2 * offsets.back());
      ASSERT_EQ(shared.at(offsets.back()), (first_row + row) * Tile::kColumns + column);
    }
    ASSERT_TRUE(conflict_free(offsets, kChunk));
  }
}

TEST(SharedLayout, LdmatrixReturnsTheTileWithoutBankConflicts) {
  for_each_tile([]<class Tile>(Tile) {
    const std::vector<int> shared = copied_in<Tile>();
    for (int row = 0; row < Tile::kRows; row += 16) {
      for (int column = 0; column < Tile::kColumns; column += 16) {
        ASSERT_NO_FATAL_FAILURE(expect_ldmatrix_reads_block<Tile>(shared, {row, column}, true));
        ASSERT_NO_FATAL_FAILURE(expect_ldmatrix_reads_block<Tile>(shared, {row, column}, false));
      }
    }
  });
}

TEST(SharedLayout, AStoredAccumulatorIsWhatTheCopyReads) {
  for_each_tile([]<class Tile>(Tile) {
    std::vector<int> shared(Tile::kSize, -1);
    for (int row = 0; row < Tile::kRows; row += 8) {
      for (int pair = 0; pair < Tile::kColumns / 8; ++pair) {
        std::vector<int> offsets;
        const int warp_row = row / 16 * 16;
        const int i = row % 16 / 8;
        for (unsigned lane = 0; lane < kWarpSize; ++lane) {
          offsets.push_back(fragment_pair_offset<Tile>(warp_row, lane, i, pair));
          for (int half = 0; half < 2; ++half) {
            shared.at(offsets.back() + half) = (warp_row + fragment_row(lane, i)) * Tile::kColumns +
                                               fragment_column(lane, 2 * pair + half);
          }
        }
        ASSERT_TRUE(conflict_free(offsets, 2));
      }
    }
    ASSERT_EQ(shared, copied_in<Tile>());
  });
}

}  // namespace
}  // namespace tileformer::portable
