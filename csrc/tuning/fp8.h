// When FP8 beats 16 bits.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "kernels/fp8/hopper/weight_gradients.h"

namespace tileformer::tuning {

// None for a projection that gains at no number of tokens.
inline std::optional<int64_t> fp8_fewest_tokens(int64_t inputs, int64_t outputs,
                                                bool is_feed_forward, bool is_adapted,
                                                int multiprocessors) {
  const int64_t narrower = std::min(inputs, outputs);
  if (narrower < (is_feed_forward && !is_adapted ? 512 : 768)) return {};
  return std::max<int64_t>(1024, int64_t{multiprocessors} * 24576 / narrower);
}

// A last round of tiles that would leave multiprocessors idle is cut into shares. Times are in
// stages.
inline hopper::SharedTiles share_tiles(std::span<const hopper::WeightGradient> jobs,
                                       int multiprocessors) {
  // Beyond this many, a sum's remainder would itself swamp a token's term.
  constexpr int kMostStagesInASum = 1024;
  constexpr int kMostShares = 16;
  const int clusters = multiprocessors / hopper::kGradientClusterSize;
  int tiles = 0, stages = 0;
  for (const hopper::WeightGradient& job : jobs)
    tiles += job.tiles(), stages = std::max(stages, ceil_div(job.tokens, hopper::kStageTokens));
  if (stages > kMostStagesInASum) return {0, tiles, ceil_div(stages, kMostStagesInASum)};

  const int rest = tiles % clusters;
  hopper::SharedTiles best{tiles};
  double least = rest == 0 ? 0 : stages + 2;
  for (int shares = 2; shares <= kMostShares; ++shares) {
    const double time = ceil_div(rest * shares, clusters) * (ceil_div(stages, shares) + 5) + 6 +
                        0.14 * rest * shares;
    if (time < least) least = time, best = {tiles - rest, rest, shares};
  }
  return best;
}

}  // namespace tileformer::tuning
