#include "layer/pass.h"

#include "tuning/host.h"

namespace tileformer::layer {

Pass::Pass(const Problem& problem)
    : problem_(problem),
      layer_(*problem.description),
      branch_dtype_(problem.branch_dtype()),
      stream_dtype_(problem.stream_dtype()),
      planner_(problem.gpu) {}

void Pass::prepare_operands(Casts& casts, Quantisations& quantisations, const Wanted* wanted) {
  operands_ = declare_operands(planner_, problem_, saved_, wanted, casts);
  casts.finish();
  Transpositions transpositions(planner_);
  const auto quantise = [&](Linear& linear) {
    std::optional<Fp8Weight>& weight = linear.parts.front().weight.fp8;
    if (!weight) return;
    if (wanted != nullptr) {
      weight->for_gradient = transpositions.quantised(weight->sources, weight->exponent);
      return;
    }
    weight->for_output = quantisations.joined(weight->sources);
    if (weight->exponent) quantisations.find_common_scale(weight->for_output, weight->exponent);
  };
  for (BlockOperands& block : operands_)
    std::ranges::for_each(block.first, quantise), quantise(block.last);
  quantisations.finish(), transpositions.finish();

  std::vector<Weight*> in_gemms;  // with the layer's own tokens
  for (int block = 0; block < block_count(); ++block) {
    if (is_narrow(block)) continue;
    for (Linear* linear : {operands_[block].first.data(), &operands_[block].last}) {
      if (linear->parts.size() == 1) in_gemms.push_back(&linear->parts[0].weight);
    }
  }
  split_ahead(planner_, in_gemms, wanted == nullptr, problem_.tokens());
}

Plan Pass::finish(bool is_training) {
  const bool has_many_steps = std::ranges::any_of(
      layer_.blocks, [](const Block& block) { return block.is_adapted() || block.is_cross(); });
  return std::move(planner_).finish(is_training, has_many_steps ? tuning::kHostLoadOfManySteps : 1);
}

bool Pass::is_narrow(int block) const {
  return suits_narrow_kernels(problem_, block) && narrow_block_takes(problem_.tokens());
}

NarrowBlock Pass::narrow_block(int block, const Buffer& input) const {
  const BlockOperands& operands = operands_[block];
  return {input, operands.first[0].weight().matrix, operands.last.weight().matrix, operands.inner,
          saved_.at(block).gates};
}

// An adapter's term comes between a GEMM and the pointwise pass, in one direction or the other.
void Pass::activate_block(int block, const Operand& input, const Activated& results,
                          bool keeps_product, bool is_repeat) {
  const BlockOperands& operands = operands_[block];
  if (!layer_.blocks[block].is_adapted())
    return activate(planner_, input, operands.first[0].weight(), operands.inner, results,
                    keeps_product);
  const Buffer product = results.product_or_slope ? results.product_or_slope : results.hidden.plain;
  apply_linear(planner_, operands.first[0], input, product, is_repeat);
  apply_pointwise(planner_, operands.inner, product, {}, results.hidden.plain);
}

Buffer Pass::memory() {
  if (memory_) return memory_;
  const Tokens& tokens = problem_.sides[kOfMemory];
  const Buffer given =
      planner_.given("memory", kMemory, tokens.count, problem_.width, tokens.dtype);
  return memory_ = cast_now(planner_, given, branch_dtype_);
}

Buffer Pass::rows(const char* name, const Buffer& saved, int64_t columns, DType dtype) {
  return saved ? saved : planner_.temporary(name, problem_.tokens(), columns, dtype);
}

Operand Pass::inner_rows(int block, const char* name, const Operand& saved, int parts) {
  if (saved) return saved;
  const int64_t columns = parts * problem_.inner_widths.at(block);
  if (!layer_.blocks[block].activates_in_fp8() && !gates_in_fp8(problem_, block))
    return rows(name, {}, columns, branch_dtype_);
  return {{}, Fp8Buffer::temporary(planner_, name, problem_.tokens(), columns, Scaled::kByGroups)};
}

}  // namespace tileformer::layer
