// Every traits type and tile type that the portable kernels are built with.
#pragma once

#include <gtest/gtest.h>

#include <utility>

#include "kernels/attention/portable/traits.cuh"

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
  const auto visit_named = [&]<class Tile>(Tile tile) {
    SCOPED_TRACE(testing::Message() << "tile " << Tile::kRows << " x " << Tile::kColumns);
    visit(tile);
  };
  for_each_traits([&]<class Traits>(Traits) {
    visit_named(typename Traits::ResidentTile{});
    visit_named(typename Traits::StreamedTile{});
    visit_named(typename Traits::ResultTile{});
  });
}

}  // namespace tileformer::portable
