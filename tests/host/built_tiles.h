// Every traits type and tile type that the kernels are built with.
#pragma once

#include <gtest/gtest.h>

#include <set>
#include <utility>
#include <vector>

#include "kernels/attention/hopper/traits.cuh"
#include "kernels/attention/portable/traits.cuh"
#include "kernels/fp8/hopper/gradient_tiles.cuh"
#include "kernels/gemm/hopper/tiles.cuh"
#include "kernels/split_gemm/hopper/tiles.cuh"

namespace tileformer {

template <class... Tiles, class Visit>
void visit_tiles(Visit visit) {
  const auto visit_named = [&]<class Tile>(Tile tile) {
    SCOPED_TRACE(testing::Message() << "tile " << Tile::kRows << " x " << Tile::kColumns);
    visit(tile);
  };
  (visit_named(Tiles{}), ...);
}

// Whether accesses of `width` 16-bit elements each, served together, all fall in different banks.
inline bool conflict_free(const std::vector<int>& offsets, int width) {
  constexpr int kBankCycle = 64;
  std::set<int> banks;
  for (const int offset : offsets) banks.insert(offset % kBankCycle / width);
  return banks.size() == offsets.size();
}

}  // namespace tileformer

namespace tileformer::hopper {

template <class Visit>
void for_each_tile(Visit visit) {
  const auto visit_size = [&]<int kSize>() {
    using Short = ForwardTraits<kSize, false>;
    using Long = ForwardTraits<kSize, has_long_kernels(kSize)>;
    visit_tiles<typename Short::QueryTile, typename Short::KeyTile, typename Long::KeyTile>(visit);
    using Backward = BackwardTraits<kSize>;
    visit_tiles<typename Backward::QueryTile, typename Backward::KeyTile,
                typename Backward::ScoreTile>(visit);
  };
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (visit_size.template operator()<kHeadSizes[kIndex]>(), ...);
  }
  (std::make_index_sequence<kHeadSizes.size()>{});
  visit_tiles<InputTile, ForwardWeightTile, BackwardWeightTile, WeightBox, ProductTile>(visit);
  visit_tiles<WideTile, NarrowTile, NarrowBox>(visit);
  visit_tiles<LeftTile<false>, LeftTile<true>, PartTile<64>, PartTile<128>>(visit);
}

}  // namespace tileformer::hopper

namespace tileformer::portable {

template <class Visit>
void for_each_traits(Visit visit) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (visit(Traits<Pass::kForward, kHeadSizes[kIndex]>{}), ...);
    (visit(Traits<Pass::kQueryGradient, kHeadSizes[kIndex]>{}), ...);
    (visit(Traits<Pass::kKeyGradient, kHeadSizes[kIndex]>{}), ...);
  }
  (std::make_index_sequence<kHeadSizes.size()>{});
}

template <class Visit>
void for_each_tile(Visit visit) {
  for_each_traits([&]<class Traits>(Traits) {
    visit_tiles<typename Traits::ResidentTile, typename Traits::StreamedTile,
                typename Traits::ResultTile, typename Traits::ScoreTile>(visit);
  });
}

}  // namespace tileformer::portable
