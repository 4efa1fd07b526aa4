// Matrices in FP8. An element is its value, in E4M3, times a power of two that it shares with its
// row, or with a group of that row's columns. That power puts their largest value in [128, 256).
//
// Since the scale is a power of two, the rounding depends on it only for elements that are 2^-13 of
// that largest one, or less.
#pragma once

#include <cstdint>

namespace tileformer {

constexpr int kFp8WidthMultiple = 16;  // rows are whole vectors
constexpr int kFp8Group = 128;         // columns

// A scale is stored as float32's exponent field. 0 is for zeros, and for values under 2^-119.
constexpr int kExponentBias = 127;

struct Fp8Matrix {
  uint8_t* values = nullptr;     // contiguous; null for no matrix
  uint8_t* exponents = nullptr;  // [groups, rows], or [rows]
  int64_t group_pitch = 0;       // the number of rows, or 0 where a row has one scale
};

}  // namespace tileformer
