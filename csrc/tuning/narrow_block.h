// How a narrow feed-forward block's passes are best spread over a GPU of compute capability 9.0.
// The constants are fitted to an H100.
#pragma once

#include <limits>

#include "kernels/feed_forward/plan.h"

namespace tileformer::feed_forward {

// In microseconds.
inline double estimated_time(const Plan& plan, Pass pass, bool gated, const Shape& shape,
                             int multiprocessors) {
  const bool split = shape.dtype == DType::kFloat32;
  const int products = pass == Pass::kWeightGradients ? 4 : held_matrices(pass, gated) + 1;
  const double product = built_width(shape.dtype, shape.width) * (split ? 0.008 : 0.0014);
  const double arithmetic = split ? 0.3 : 0.2;
  const double alone = products * product + 2 * arithmetic;
  const double step = std::max(alone, plan.groups * std::max(products * product, arithmetic));
  const int64_t blocks = int64_t{plan.blocks_a_share()} * plan.shares;
  const auto waves = static_cast<double>(ceil_div(blocks, multiprocessors));
  const double passing = waves * (3 + ceil_div(plan.steps, plan.shares) * step);
  const double elements = static_cast<double>(plan.tiles) * kTileSize * shape.width * plan.shares;
  if (pass == Pass::kWeightGradients) return passing + elements * 6e-6 + 0.04 * plan.shares;
  return plan.shares == 1 ? passing : passing + 4 + elements * 3e-6;
}

inline Plan fastest_plan(Pass pass, bool gated, const Shape& shape, int multiprocessors) {
  Plan plan{ceil_div(shape.tokens, kTileSize), ceil_div(shape.hidden, kTileSize)};
  if (pass == Pass::kWeightGradients) std::swap(plan.tiles, plan.steps);
  Plan best = plan;
  double least = std::numeric_limits<double>::infinity();
  // Three waves of shares at most, which bounds their memory.
  for (plan.groups = most_groups(pass, gated); plan.groups > 0; --plan.groups) {
    for (int waves = 0; waves <= 3; ++waves) {
      plan.shares = std::clamp(waves * multiprocessors / plan.blocks_a_share(), 1, plan.steps);
      plan.shares = ceil_div(plan.steps, ceil_div(plan.steps, plan.shares));
      const double time = estimated_time(plan, pass, gated, shape, multiprocessors);
      if (time < least) least = time, best = plan;
    }
  }
  return best;
}

}  // namespace tileformer::feed_forward
