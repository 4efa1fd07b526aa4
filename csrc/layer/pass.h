// What a layer's forward and backward both start from: the given tensors, as each block takes them.
#pragma once

#include "layer/saved.h"
#include "layer/steps/gemm.h"
#include "layer/steps/narrow_block.h"
#include "layer/steps/rows.h"

namespace tileformer::layer {

struct BlockOperands {
  NormWeights norm;
  Weight first;  // the weights are in the branch's dtype
  Weight last;
  Pointwise inner;  // the first projection's bias, and the branch's own activation and dropout
  Pointwise join;   // the last projection's bias, and the dropout before the sum
};

class Pass {
 protected:
  explicit Pass(const Problem& problem);

  // Fills `operands_`. A forward writes the casts that are saved, and a backward reads them.
  void prepare_operands(Casts& casts, bool is_forward);

  int block_count() const { return static_cast<int>(layer_.blocks.size()); }
  bool attends(int block) const {
    return std::holds_alternative<Attention>(layer_.blocks[block].inner);
  }
  bool is_narrow(int block) const;
  NarrowBlock narrow_block(int block, const Buffer& input) const;

  // `saved`, or where that is absent a temporary with a row for each token.
  Buffer rows(const char* name, const Buffer& saved, int64_t columns, DType dtype);
  Buffer branch_rows(const char* name, const Buffer& saved = {}) {
    return rows(name, saved, problem_.width, branch_dtype_);
  }
  Buffer stream_rows(const char* name, const Buffer& saved = {}) {
    return rows(name, saved, problem_.width, stream_dtype_);
  }

  const Problem& problem_;
  const Description& layer_;
  const DType branch_dtype_;
  const DType stream_dtype_;
  Planner planner_;
  Saved saved_;
  std::array<BlockOperands, kMostBlocks> operands_;

 private:
  std::vector<Buffer> given(const char* name, const std::vector<int>& tensors, int64_t rows,
                            int64_t columns);
  Buffer given_vector(const std::optional<int>& tensor);
};

}  // namespace tileformer::layer
