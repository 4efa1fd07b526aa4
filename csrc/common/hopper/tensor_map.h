// What TMA needs to know about a tensor of 16-bit elements.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace tileformer::hopper {

// Axes run from the innermost: columns, rows, and two more. The data and every stride are
// multiples of 16 bytes, and no size is 0.
struct StridedTensor {
  const void* data;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> strides;  // in elements, from the rows' on
};

// For copies of one panel of a SharedTile. What lies outside the tensor arrives as zeros.
CUtensorMap tensor_map(const StridedTensor& tensor, int box_rows, int panel_columns);

}  // namespace tileformer::hopper
