// When FP8 beats 16 bits.
#pragma once

#include <algorithm>
#include <optional>

#include "common/fp8.h"

namespace tileformer::tuning {

// None for a projection that gains at no number of tokens.
inline std::optional<int64_t> fp8_fewest_tokens(int64_t inputs, int64_t outputs, bool is_feed_forward,
                                                bool is_adapted, int multiprocessors) {
  const int64_t narrower = std::min(inputs, outputs);
  if (narrower < (is_feed_forward && !is_adapted ? 512 : 768)) return {};
  return std::max<int64_t>(1024, int64_t{multiprocessors} * 24576 / narrower);
}

}  // namespace tileformer::tuning
