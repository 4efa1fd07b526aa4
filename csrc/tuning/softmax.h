// Which kernel serves a plain softmax along the last axis. Measured on an H100.
#pragma once

#include "common/row_teams.h"

namespace tileformer::tuning {

// A team has at least four packs, and is fast only on rows of whole ones that it holds at once.
constexpr bool suits_row_teams(int64_t width) {
  return width % kPackSize == 0 && width > int64_t{2} * kPackSize &&
         width <= int64_t{kLargestTeam} * kPackSize;
}

}  // namespace tileformer::tuning
