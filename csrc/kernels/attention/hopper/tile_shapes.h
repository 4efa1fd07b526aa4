// The one table of the Hopper kernels' tile sizes, ring depths and register budgets.
#pragma once

#include <array>
#include <cstdint>

namespace tileformer::hopper {

constexpr std::array kHeadSizes = {16, 32, 64, 80, 96, 128, 192, 256};  // others are padded

// Whether a forward's warpgroups run freely, which wastes least on short sequences; or take turns
// at the tensor cores, with the next scores under way during each softmax.
enum class Pace : uint8_t { kFree, kInTurns };

struct ForwardShape {
  Pace pace;
  int groups;  // of 64 queries each
  int key_tile;
  int query_stages;
  int key_stages;
  int value_stages;
  bool has_runs;  // a loop of its own for plain steps, where there are registers for it
};

struct ForwardRegisters {
  int at_launch;
  int producer;
  int group;
};

constexpr ForwardRegisters forward_registers(int groups) {
  return groups == 3 ? ForwardRegisters{128, 32, 160} : ForwardRegisters{168, 40, 232};
}

// The commonest head sizes have a second kernel in each pass, for long sequences.
constexpr bool has_long_kernels(int head_size) { return head_size == 64 || head_size == 128; }

constexpr ForwardShape forward_shape(int head_size, bool is_long) {
  if (head_size <= 64) return {Pace::kFree, 3, 128, 3, 4, 4, is_long};
  if (head_size <= 96) return {Pace::kFree, 3, 128, 2, 3, 3, false};
  if (head_size <= 128 && !is_long) return {Pace::kFree, 3, 128, 2, 2, 2, false};
  if (head_size <= 128) return {Pace::kInTurns, 2, 128, 2, 2, 2, true};
  if (head_size <= 192) return {Pace::kInTurns, 2, 96, 1, 2, 2, true};
  return {Pace::kInTurns, 2, 80, 1, 2, 2, false};
}

struct BackwardShape {
  static constexpr int kQueryTile = 64;
  static constexpr int kRegistersAtLaunch = 128;
  int key_tile;  // 128 for two groups of 64 keys; or 64, for one group a gradient
  int key_stages;
  int query_stages;
  int score_stages;
  int producer_registers;
  int key_group_registers;
  int query_group_registers;
  int terms_ahead;             // of a lane's 16, those that it has registers to read early
  int query_gradient_columns;  // at a time
  int kept_term_tiles;  // a whole head of up to this many tiles of queries needs no side kernel
};

constexpr BackwardShape backward_shape(int head_size) {
  if (head_size <= 64) return {128, 2, 4, 3, 64, 184, 80, 16, head_size, 10};
  if (head_size <= 96) return {128, 2, 3, 2, 48, 192, 80, 8, head_size, 0};
  if (head_size <= 128) return {128, 1, 3, 2, 32, 208, 64, 0, 64, 0};
  if (head_size <= 192) return {64, 1, 3, 2, 48, 184, 96, 16, 64, 0};
  return {64, 1, 2, 2, 32, 200, 80, 8, 64, 0};
}

}  // namespace tileformer::hopper
