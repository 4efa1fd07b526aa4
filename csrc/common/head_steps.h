// What happens to each head of the queries and keys before attention: a norm, and then rotary
// positions, which turn its first features, in halves a and b, into
//
//   (a, b) * cos + (-b, a) * sin
#pragma once

#include "common/dtype.h"
#include "common/norm_kind.h"

namespace tileformer {

constexpr int kMostHeadRuns = 3;
constexpr int kWidestPreparedHead = 256;

// Neighbouring heads that are treated alike.
struct HeadRun {
  int64_t first_column = 0;
  int heads = 0;
  bool rotates = false;
  NormKind norm = NormKind::kNone;
  AnyVector weight;
  AnyVector bias;
  float weight_offset = 0;
  float eps = 0;
  // Optional in a backward, each [partial_rows, head_size]: a gradient is the sum of the rows.
  float* weight_partials = nullptr;
  float* bias_partials = nullptr;
};

// Contiguous [rows, size]. Token t has row t % rows.
struct RotationTables {
  AnyVector cos;
  AnyVector sin;
  int64_t rows = 1;
  int size = 0;
};

}  // namespace tileformer
