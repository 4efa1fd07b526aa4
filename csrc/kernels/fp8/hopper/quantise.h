// The passes that make FP8 operands, where the kernel before cannot. Matrices are contiguous and
// 16-byte aligned, and their widths are multiples of kFp8WidthMultiple.
#pragma once

#include <cuda_runtime_api.h>

#include "common/dtype.h"
#include "common/fp8.h"

namespace tileformer::hopper {

constexpr int kMostFp8Jobs = 12;

template <class Job>
struct Fp8Jobs {
  Job all[kMostFp8Jobs];
  int count = 0;
};

// With a scale for each row.
struct RowsJob {
  AnyVector source;
  int64_t rows = 0;
  int64_t columns = 0;
  Fp8Matrix target;
};

void launch_quantise_rows(const Fp8Jobs<RowsJob>& jobs, cudaStream_t stream);

// With a scale for each 256 columns of a row: for a gradient whose parts differ in size.
struct GroupsParams {
  AnyVector source;  // of 16 bits
  int64_t rows = 0;
  int64_t columns = 0;
  Fp8Matrix target;
  int64_t partial_rows = 0;   // from groups_partial_rows
  float* partials = nullptr;  // optional, [partial_rows, columns]: they add up to the rows' sum
};

int64_t groups_partial_rows(int64_t rows, int64_t columns, int multiprocessors);

void launch_quantise_groups(const GroupsParams& params, cudaStream_t stream);

// The scale that serves all of a matrix's rows.
struct CommonScaleJob {
  const uint8_t* exponents = nullptr;
  int64_t rows = 0;  // a multiple of 16
  uint32_t* exponent = nullptr;
};

void launch_common_scales(const Fp8Jobs<CommonScaleJob>& jobs, cudaStream_t stream);

// Hopper multiplies FP8 only along the rows of both operands. The target's rows are filled with
// zeros up to a whole vector.
struct TransposeJob {
  AnyVector source;
  // For all of it. Null, in every job of a launch, if the sources are FP8's values already.
  const uint32_t* exponent = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  uint8_t* target = nullptr;
  int64_t target_pitch = 0;
};

void launch_transpose(const Fp8Jobs<TransposeJob>& jobs, cudaStream_t stream);

}  // namespace tileformer::hopper
