#include "layer/pass.h"

namespace tileformer::layer {

Pass::Pass(const Problem& problem)
    : problem_(problem),
      layer_(*problem.description),
      branch_dtype_(problem.branch_dtype()),
      stream_dtype_(problem.stream_dtype()),
      planner_(problem.gpu) {}

void Pass::prepare_operands(Casts& casts, bool is_forward) {
  const int64_t width = problem_.width;
  const Buffer seed =
      layer_.has_dropout() ? planner_.given("seed", kSeed, 1, 2, DType::kFloat32) : Buffer();
  const auto weight = [&](const Projection& projection, const Buffer& saved, int64_t rows,
                          int64_t columns) {
    if (saved && !is_forward) return Weight{saved};
    return Weight{casts.joined(given("weight", projection.weights, rows, columns), saved)};
  };
  // A GEMM takes its bias in its own type. The other kernels take any, but for the split GEMM's.
  const auto bias = [&](const Projection& projection, int64_t size, bool is_in_gemm) {
    const std::vector<Buffer> parts = given("bias", projection.biases, size, 1);
    const bool as_it_is = parts.size() == 1 && !is_in_gemm && branch_dtype_ != DType::kFloat32;
    return as_it_is ? parts[0] : casts.joined(parts);
  };

  std::vector<Weight*> in_gemms;
  for (int index = 0; index < block_count(); ++index) {
    const Block& block = layer_.blocks[index];
    const int64_t outputs = problem_.outputs_of_first(index);
    BlockOperands& operands = operands_.at(index);
    operands.norm = {given_vector(block.norm.weight), given_vector(block.norm.bias),
                     block.norm.eps};
    operands.first = weight(block.first, saved_.at(index).first_weight, outputs, width);
    operands.last =
        weight(block.last, saved_.at(index).last_weight, width, problem_.inner_widths.at(index));
    operands.inner.dropout = Planner::dropout(2 * index, block.inner_dropout, seed);
    operands.join.dropout = Planner::dropout(2 * index + 1, block.dropout, seed);
    if (is_forward) operands.join.bias = bias(block.last, width, false);
    if (is_forward || !attends(index))
      operands.inner.bias = bias(block.first, outputs, attends(index));
    if (!attends(index)) operands.inner.activation = std::get<FeedForward>(block.inner).activation;
    if (!is_narrow(index)) in_gemms.insert(in_gemms.end(), {&operands.first, &operands.last});
  }
  casts.finish();
  split_ahead(planner_, in_gemms, is_forward, problem_.tokens);
}

bool Pass::is_narrow(int block) const {
  return !attends(block) && narrow_block_takes(problem_.tokens) &&
         layer::is_narrow(problem_.gpu, branch_dtype_, problem_.width,
                          problem_.inner_widths.at(block));
}

NarrowBlock Pass::narrow_block(int block, const Buffer& input) const {
  const BlockOperands& operands = operands_.at(block);
  return {input, operands.first.matrix, operands.last.matrix, operands.inner,
          saved_.at(block).gates};
}

Buffer Pass::rows(const char* name, const Buffer& saved, int64_t columns, DType dtype) {
  return saved ? saved : planner_.temporary(name, problem_.tokens, columns, dtype);
}

// The parts of a matrix of so many rows.
std::vector<Buffer> Pass::given(const char* name, const std::vector<int>& tensors, int64_t rows,
                                int64_t columns) {
  std::vector<Buffer> parts;
  parts.reserve(tensors.size());
  for (const int tensor : tensors) {
    parts.push_back(planner_.given(name, tensor, rows / std::ssize(tensors), columns,
                                   problem_.dtypes.at(tensor)));
  }
  return parts;
}

Buffer Pass::given_vector(const std::optional<int>& tensor) {
  if (!tensor) return {};
  return planner_.given("norm weight or bias", *tensor, problem_.width, 1,
                        problem_.dtypes.at(*tensor));
}

}  // namespace tileformer::layer
