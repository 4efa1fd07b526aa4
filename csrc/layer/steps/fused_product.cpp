#include "layer/steps/fused_product.h"

namespace tileformer::layer {
namespace {

constexpr int kRankMultiple = 8;  // TMA's rows are whole vectors

}  // namespace

// Each of its weights can have one adapter.
bool FusedProduct::try_carry_adapters(const Linear& linear, int64_t first_output) {
  std::array<Buffer, 2> ups;
  std::array<hopper::Rider::Weight, 2> places;
  int ranks = 0;
  for (const AdapterBundle& bundle : linear.bundles) {
    for (const AdapterBundle::Member& member : bundle.members) {
      const int rank = static_cast<int>(member.up.columns);
      if (rank % kRankMultiple != 0) return false;
      for (int which = 0; which < (other_weight ? 2 : 1); ++which) {
        const int64_t row = first_output + int64_t{which} * sizes.n - member.first_output;
        if (row < 0 || row >= member.up.rows) continue;
        if (ups.at(which)) return false;
        ups.at(which) = member.up.part(row, sizes.n);
        places.at(which) = {nullptr, ranks, rank};
      }
      ranks += rank;
    }
  }
  if (!ups[0] && !ups[1]) return true;
  // A weight that has none gets the other's, placed past the end, where it adds zeros.
  for (const int which : {0, 1}) {
    if (ups.at(which)) continue;
    ups.at(which) = ups.at(1 - which);
    places.at(which) = {nullptr, round_up(ranks, hopper::kGemmDepth), places.at(1 - which).depth};
  }
  sizes.rider = {ranks, nullptr, places[0], places[1]};
  rider_weights = ups;
  return true;
}

bool FusedProduct::try_carry_adapters(LinearGradient& gradient) {
  const std::vector<AdapterBundle>& bundles = gradient.linear().bundles;
  if (bundles.empty()) return true;
  const AdapterBundle& bundle = bundles.front();
  const int ranks = static_cast<int>(bundle.downs.rows);
  if (bundles.size() > 1 || bundle.dropout || ranks % kRankMultiple != 0 ||
      bundle.members.front().up_in_float32)
    return false;
  sizes.rider = {ranks, nullptr, {nullptr, 0, ranks}, {}};
  rider_input = gradient.reduced_gradient(0);
  rider_weights = {bundle.downs};
  return true;
}

}  // namespace tileformer::layer
