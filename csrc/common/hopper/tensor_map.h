// What TMA needs to know about a tensor of 16-bit elements.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace tileformer::hopper {

struct TensorAxis {
  int64_t size;    // not 0
  int64_t stride;  // in elements, and a multiple of 16 bytes
};

// For copies of one panel of a SharedTile, from 16-byte aligned data. The axes are the rows', and
// up to three more. What lies outside the tensor arrives as zeros.
CUtensorMap tensor_map(const void* data, int64_t columns, std::initializer_list<TensorAxis> axes,
                       int box_rows, int panel_columns);

}  // namespace tileformer::hopper
