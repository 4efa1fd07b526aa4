// LayerScale and drop path. The latter has one bit for each sequence: column 0's, in that row.
#pragma once

#include "common/dropout.h"
#include "common/dtype.h"

namespace tileformer {

struct BranchScales {
  AnyVector by_column;
  Dropout drop_path;
  // Row r belongs to sequence r / rows_in_a_run % sequences.
  int64_t rows_in_a_run = 1;
  int64_t sequences = 1;

  bool any() const { return by_column.data != nullptr || drop_path.active(); }
};

}  // namespace tileformer
