// How decode attention is shared out among blocks and warps.
//
// The query rows of a KV head are its query heads times the new tokens. A warp takes 8 or 16 of
// them, and a team is the warps that share one stream of tiles. A block's teams take neighbouring
// heads, or alternate tiles of one head. A sequence is split among blocks by its own length.
#pragma once

#include <algorithm>
#include <numeric>

#include "common/integer.h"

namespace tileformer::decode {

constexpr int kBlockWarps = 4;
constexpr int kLargestCount = 1 << 30;  // of tokens, which are counted in 32 bits
constexpr int kRingMultiple = 32;       // whole tiles of either kind

struct Problem {
  int batch;
  int capacity;  // tokens
  int kv_heads;
  int head_ratio;
  int new_tokens;
  bool heads_interleaved;      // a token's rows lie together, rather than a head's
  int window = kLargestCount;  // the keys that a query sees, with its own
  bool wraps = false;          // the rows are a ring, in which position p lies at p % capacity

  TILEFORMER_HOST_DEVICE int query_rows() const { return head_ratio * new_tokens; }

  TILEFORMER_HOST_DEVICE int64_t output_rows() const {
    return int64_t{batch} * kv_heads * query_rows();
  }

  TILEFORMER_HOST_DEVICE int new_token(unsigned query_row) const {
    return new_tokens == 1 ? 0 : static_cast<int>(query_row / head_ratio);
  }

  // Of [batch, new token, query head].
  TILEFORMER_HOST_DEVICE int64_t output_row(int sequence, int kv_head, int query_row) const {
    const int in_sequence =
        (new_token(query_row) * (kv_heads - 1) + kv_head) * head_ratio + query_row;
    return int64_t{sequence} * kv_heads * query_rows() + in_sequence;
  }

  // The keys before this one are visible.
  TILEFORMER_HOST_DEVICE int horizon(int length, int query_row) const {
    return length - (new_tokens - 1 - new_token(query_row));
  }

  // No query sees an earlier one.
  TILEFORMER_HOST_DEVICE int first_key(int length) const {
    const int end = horizon(length, 0);
    return end > window ? end - window : 0;
  }

  TILEFORMER_HOST_DEVICE int tile_count(int length, int tile_tokens) const {
    return ceil_div(length, tile_tokens) - first_key(length) / tile_tokens;
  }
};

struct KernelShape {
  int tile_tokens;
  int warp_rows;
  int most_teams;  // whose stages fit in a block's shared memory; a power of two
};

struct TileRange {
  int first;
  int end;
};

struct BlockWork {
  int sequence;
  int split;
  int first_head;
  int first_row;
};

struct Plan {
  int tile_tokens;
  int team_warps;
  int team_rows;
  int block_heads;
  int slices;  // teams to a head
  int head_blocks;
  int passes;  // blocks that it takes to cover a head's query rows
  int splits;
  // The next kernel may start at once. That gains where both are short: a long one's blocks would
  // settle unevenly, wherever there is room among these.
  bool admits_early;

  int block_warps() const { return team_warps * block_heads * slices; }

  int64_t blocks(const Problem& problem) const {
    return int64_t{problem.batch} * splits * passes * head_blocks;
  }

  // Blocks that read the same tokens are neighbours, so they run together and share cache lines.
  TILEFORMER_HOST_DEVICE BlockWork work(unsigned block) const {
    const unsigned part = block / passes / head_blocks;
    return {static_cast<int>(part / splits), static_cast<int>(part % splits),
            static_cast<int>(block / passes % head_blocks * block_heads),
            static_cast<int>(block % passes * team_rows)};
  }

  TILEFORMER_HOST_DEVICE int tiles_per_split(unsigned all) const {
    return static_cast<int>(ceil_div(all > 0 ? all : 1, splits * slices) * slices);
  }

  // Of a sequence of `all` tiles. The rest have no tokens, and write nothing.
  TILEFORMER_HOST_DEVICE int used_splits(unsigned all) const {
    return static_cast<int>(ceil_div(all, tiles_per_split(all)));
  }

  TILEFORMER_HOST_DEVICE TileRange tiles(int all, int split) const {
    const int each = tiles_per_split(all);
    return {split * each, (split + 1) * each < all ? (split + 1) * each : all};
  }
};

struct Gpu {
  int multiprocessors;
  int resident_blocks;  // on each
};

// The count that finishes soonest when every sequence is full. A round is a tile for each team.
// Costs are in quarters of a microsecond on an H100, where two blocks keep a multiprocessor busy.
inline int choose_splits(int64_t unsplit_blocks, int rounds, Gpu gpu) {
  constexpr int kRoundAlone = 4, kRoundInCompany = 3, kBlockEnds = 3, kMerge = 10;
  constexpr int kMostRounds = 512;  // so that one long sequence cannot hold up a large batch
  const auto cost = [&](int splits) {
    const int64_t queued = ceil_div(unsplit_blocks * splits, gpu.multiprocessors);
    const int64_t waves = ceil_div(queued, gpu.resident_blocks);
    const bool ends_alone = (queued - 1) % gpu.resident_blocks == 0;
    const int64_t round =
        queued * kRoundInCompany + (ends_alone ? kRoundAlone - kRoundInCompany : 0);
    return ceil_div(rounds, splits) * round + (queued + waves) * kBlockEnds +
           (splits > 1 ? kMerge : 0);
  };
  const int fewest = ceil_div(rounds, kMostRounds);
  const int64_t filling = int64_t{2} * gpu.multiprocessors / unsplit_blocks;
  int best = fewest;
  for (int splits = fewest + 1; splits <= std::min<int64_t>(rounds, fewest + filling + 4);
       ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

// Of a full sequence.
inline int count_rounds(const Problem& problem, const Plan& plan) {
  const int keys =
      std::min(problem.capacity - problem.new_tokens, problem.window) + problem.new_tokens;
  return ceil_div(std::max(keys, 1), plan.tile_tokens * plan.slices);
}

inline Plan make_plan(const Problem& problem, KernelShape shape, Gpu gpu) {
  const int row_warps = ceil_div(problem.query_rows(), shape.warp_rows);
  Plan plan{.tile_tokens = shape.tile_tokens, .splits = 1};
  plan.team_warps = row_warps > 2 ? kBlockWarps : row_warps;
  plan.team_rows = plan.team_warps * shape.warp_rows;
  plan.passes = ceil_div(row_warps, plan.team_warps);
  const int teams = std::min(kBlockWarps / plan.team_warps, shape.most_teams);
  plan.block_heads = problem.heads_interleaved ? std::gcd(teams, problem.kv_heads) : 1;
  plan.head_blocks = problem.kv_heads / plan.block_heads;
  plan.slices = teams / plan.block_heads;
  plan.splits = choose_splits(plan.blocks(problem), count_rounds(problem, plan), gpu);
  return plan;
}

}  // namespace tileformer::decode
