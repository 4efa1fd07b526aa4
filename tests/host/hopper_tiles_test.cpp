// The Hopper kernels' tiles, against the layouts that TMA and wgmma are documented to use.
#include <cute/tensor.hpp>
// After tensor.hpp, which it relies on.
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "built_tiles.h"
#include "common/fragments.cuh"

namespace tileformer::hopper {
namespace {

// What the hardware does to a byte address, in rows of `row_bytes`. Returns an element's offset.
int swizzled(int address, int row_bytes) {
  const int chunks = row_bytes / kVectorBytes;
  return (address ^ (address >> 7) % chunks << 4) / 2;
}

template <class Tile>
int layout_offset(int row, int column) {
  return typename Tile::Layout{}(row, column);
}

TEST(Tma, ABoxAPanelWritesEachElementOnceWhereTheLayoutHasIt) {
  for_each_tile([]<class Tile>(Tile) {
    std::vector<int> writes(Tile::kSize);
    for (int first = 0; first < Tile::kColumns; first += Tile::kPanel) {
      for (int element = 0; element < Tile::kRows * Tile::kPanel; ++element) {
        const int offset = swizzled(2 * (first * Tile::kRows + element), 2 * Tile::kPanel);
        ++writes.at(offset);
        ASSERT_EQ(offset,
                  layout_offset<Tile>(element / Tile::kPanel, first + element % Tile::kPanel));
      }
    }
    ASSERT_EQ(writes, std::vector<int>(Tile::kSize, 1));
  });
}

TEST(Tma, WeightBoxesMakeUpEitherWeightTile) {
  for (int n = 0; n < kGemmTileColumns; ++n) {
    const int box = n / WeightBox::kRows * WeightBox::kSize;
    for (int k = 0; k < kGemmDepth; ++k) {
      const int within = n % WeightBox::kRows;
      ASSERT_EQ(layout_offset<ForwardWeightTile>(n, k), box + layout_offset<WeightBox>(within, k));
      ASSERT_EQ(layout_offset<BackwardWeightTile>(k, n), box + layout_offset<WeightBox>(k, within));
    }
  }
}

// The element that wgmma reads for index i of the free axis and term k, given this descriptor.
int wgmma_offset(const cute::GmmaDescriptor& descriptor, Summed summed, int i, int k) {
  const auto& fields = descriptor.bitfield;
  const int row_bytes = 256 >> fields.layout_type_;
  const int stride = fields.stride_byte_offset_ * kVectorBytes;
  const int leading = fields.leading_byte_offset_ * kVectorBytes;
  const int along = summed == Summed::kColumns ? i / 8 * stride + i % 8 * row_bytes + 2 * k
                                               : 2 * i / row_bytes * leading + 2 * i % row_bytes +
                                                     k / 8 * stride + k % 8 * row_bytes;
  return swizzled(fields.start_address_ * kVectorBytes + along, row_bytes);
}

template <class Tile, Summed kSummed>
void expect_wgmma_reads_the_tile() {
  using Geometry = OperandGeometry<Tile, kSummed>;
  constexpr bool kByRows = kSummed == Summed::kColumns;
  constexpr int kFree = kByRows ? Tile::kRows : Tile::kColumns;
  for (int first = 0; first < kFree; first += kGroupRows) {
    for (int slice = 0; slice < Tile::kSize / kFree; slice += kSliceDepth) {
      const cute::GmmaDescriptor descriptor(Geometry::kFixedBits + Geometry::start(first, 0) +
                                            Geometry::start(0, slice));
      for (int i = first; i < kFree; ++i) {
        for (int k = slice; k < slice + kSliceDepth; ++k) {
          ASSERT_EQ(wgmma_offset(descriptor, kSummed, i - first, k - slice),
                    kByRows ? layout_offset<Tile>(i, k) : layout_offset<Tile>(k, i));
        }
      }
    }
  }
}

TEST(Wgmma, DescriptorsReadTheTileEitherWayRound) {
  for_each_tile([]<class Tile>(Tile) {
    expect_wgmma_reads_the_tile<Tile, Summed::kColumns>();
    expect_wgmma_reads_the_tile<Tile, Summed::kRows>();
  });
}

TEST(Wgmma, AWarpHoldsSixteenRowsAsForMmaSync) {
  constexpr int kColumns = 128;
  for (int thread = 0; thread < kGroupThreads; ++thread) {
    Accumulator<kWarpRows, kColumns> result;
    result.for_each([&](int i, int j, float& element) {
      const int row = thread / kWarpSize * kWarpRows + fragment_row(thread % kWarpSize, i);
      element = static_cast<float>(row + kGroupRows * fragment_column(thread % kWarpSize, j));
    });
    for (int value = 0; value < kColumns / 2; ++value) {
      const int index = cute::GMMA::CLayout_64xN<kColumns>{}(thread, value);
      ASSERT_EQ(result.atom(0, value / 4, value % 4), index);
      if (value < 8) {
        ASSERT_EQ(cute::GMMA::ALayout_64x16{}(thread, value), index);
      }
    }
  }
}

// stmatrix and the backward's helpers give eight lanes one chunk of eight rows.
TEST(SharedLayout, AColumnOfChunksIsFreeOfBankConflicts) {
  for_each_tile([]<class Tile>(Tile) {
    for (int row = 0; row < Tile::kRows; row += kWarpRows) {
      for (int column = 0; column < Tile::kColumns; column += kSliceDepth) {
        std::vector<int> offsets[4];
        for (unsigned lane = 0; lane < kWarpSize; ++lane) {
          const TileCoordinate own = matrices_down_first(lane);
          offsets[lane / 8].push_back(Tile::offset({row, column}, own));
          ASSERT_EQ(offsets[lane / 8].back(),
                    layout_offset<Tile>(row + own.row, column + own.column));
        }
        for (const auto& together : offsets) ASSERT_TRUE(conflict_free(together, kChunk));
      }
    }
  });
}

TEST(SharedLayout, AnEpiloguesRowIsFreeOfBankConflicts) {
  for (int row = 0; row < ProductTile::kRows; ++row) {
    std::vector<int> offsets[4];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      offsets[lane / 8].push_back(layout_offset<ProductTile>(row, lane * kChunk));
    }
    for (const auto& together : offsets) ASSERT_TRUE(conflict_free(together, kChunk));
  }
}

TEST(FragmentStore, EachLaneStoresTheChunkThatItWasTraded) {
  for_each_tile([]<class Tile>(Tile) {
    constexpr int kChunks = Tile::kColumns / kChunk;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int first = 0; first < 2 * kChunks; first += 4) {
        const int chunk = first + lane % 4;
        const TileCoordinate at = traded_chunk<kChunks>(lane, first);
        ASSERT_EQ(at.row, fragment_row(lane, chunk / kChunks));
        ASSERT_EQ(at.column, chunk % kChunks * kChunk);
      }
    }
  });
}

}  // namespace
}  // namespace tileformer::hopper
