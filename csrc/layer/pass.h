// What a layer's forward and backward both start from.
#pragma once

#include "layer/operands.h"
#include "layer/steps/gate.h"
#include "layer/steps/narrow_block.h"
#include "layer/steps/projections.h"

namespace tileformer::layer {

class Pass {
 protected:
  explicit Pass(const Problem& problem);

  // Fills `operands_`, and finishes both kinds of conversion. `wanted` is null in a forward.
  void prepare_operands(Casts& casts, Quantisations& quantisations, const Wanted* wanted);

  Plan finish(bool is_training);

  int block_count() const { return problem_.block_count(); }
  bool attends(int block) const { return layer_.blocks[block].attention() != nullptr; }
  bool is_narrow(int block) const;
  NarrowBlock narrow_block(int block, const Buffer& input) const;

  // A feed-forward branch, up to its last projection. See `activate`.
  void activate_block(int block, const Operand& input, const Activated& results, bool keeps_product,
                      bool is_repeat);

  // In the branch's dtype.
  Buffer memory();

  // `saved`, or where that is absent a temporary with a row for each token.
  Buffer rows(const char* name, const Buffer& saved, int64_t columns, DType dtype);
  Buffer branch_rows(const char* name, const Buffer& saved = {}) {
    return rows(name, saved, problem_.width, branch_dtype_);
  }
  Buffer stream_rows(const char* name, const Buffer& saved = {}) {
    return rows(name, saved, problem_.width, stream_dtype_);
  }

  // Likewise between a feed-forward branch's projections: in FP8 by groups, where it is so there.
  Operand inner_rows(int block, const char* name, const Operand& saved = {}, int parts = 1);

  const Problem& problem_;
  const Description& layer_;
  const DType branch_dtype_;
  const DType stream_dtype_;
  Planner planner_;
  Saved saved_;
  std::vector<BlockOperands> operands_;

 private:
  Buffer memory_;
};

}  // namespace tileformer::layer
