// The one table of the Hopper kernels' tile sizes, ring depths and register budgets.
#pragma once

#include <array>

namespace tileformer::hopper {

constexpr std::array kHeadSizes = {16, 32, 64, 80, 96, 128};  // others are padded to the next
constexpr int kKeyTile = 128;

struct ForwardShape {
  static constexpr int kGroups = 3;  // of 64 queries each
  static constexpr int kRegistersAtLaunch = 128;
  static constexpr int kProducerRegisters = 32;
  static constexpr int kGroupRegisters = 160;
  int query_stages;
  int key_stages;
  int value_stages;
};

constexpr ForwardShape forward_shape(int head_size) {
  if (head_size <= 64) return {3, 4, 4};
  if (head_size <= 96) return {2, 3, 3};
  return {2, 2, 2};
}

struct BackwardShape {
  static constexpr int kGroups = 2;  // of 64 keys each
  static constexpr int kQueryTile = 64;
  static constexpr int kRegistersAtLaunch = 128;
  int key_stages;
  int query_stages;
  int score_stages;
  int producer_registers;
  int key_group_registers;
  int query_group_registers;
  bool holds_both_products;    // the scores and their gradient fit in registers at once
  int query_gradient_columns;  // at a time
  int kept_term_tiles;  // a whole head of up to this many tiles of queries needs no side kernel
};

constexpr BackwardShape backward_shape(int head_size) {
  if (head_size <= 64) return {2, 4, 3, 64, 184, 80, true, head_size, 10};
  if (head_size <= 96) return {2, 3, 2, 48, 192, 80, false, head_size, 0};
  return {1, 3, 2, 32, 208, 64, false, 64, 0};
}

}  // namespace tileformer::hopper
