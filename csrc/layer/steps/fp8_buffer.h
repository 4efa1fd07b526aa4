// A matrix in FP8, in a plan: see common/fp8.h.
#pragma once

#include "common/fp8.h"
#include "common/integer.h"
#include "layer/planner.h"

namespace tileformer::layer {

enum class Scaled : uint8_t { kByRow, kByGroups };

// It may be absent. Its storage has as many rows, and holds the values and then the exponents.
struct Fp8Buffer {
  int64_t columns = 0;
  Scaled scaled = Scaled::kByRow;
  Buffer storage;

  static Fp8Buffer temporary(Planner& planner, const char* name, int64_t rows, int64_t columns,
                             Scaled scaled) {
    Fp8Buffer buffer{columns, scaled};
    buffer.storage = planner.temporary(name, rows, buffer.words_a_row(), DType::kFloat32);
    return buffer;
  }

  explicit operator bool() const { return static_cast<bool>(storage); }
  int64_t rows() const { return storage.rows; }

  int64_t words_a_row() const {
    const int64_t exponents = scaled == Scaled::kByRow ? 1 : ceil_div(columns, kFp8Group);
    return ceil_div(columns + exponents, sizeof(float));
  }

  Fp8Matrix read(Launcher& at, int64_t first_row = 0) const {
    return from(at.read<uint8_t>(storage), first_row);
  }

  Fp8Matrix write(Launcher& at, int64_t first_row = 0) const {
    return from(at.write<uint8_t>(storage), first_row);
  }

 private:
  Fp8Matrix from(uint8_t* start, int64_t first_row) const {
    if (start == nullptr) return {};
    return {start + first_row * columns, start + rows() * columns + first_row,
            scaled == Scaled::kByRow ? 0 : rows()};
  }
};

}  // namespace tileformer::layer
