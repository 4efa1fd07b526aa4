// A call's tensors, checked against its description: the problem that they pose, and the memory
// that its plan runs on.
#pragma once

#include "ops/layer/call.h"
#include "ops/norm.h"
#include "ops/planning.h"

namespace tileformer::layer {

class Call : TorchMemory {
 public:
  // `tokens` is the input, or the output's gradient. It raises unless the tensors fit them and each
  // other: in a backward too, since autograd does not see an edit through `.data`.
  Call(const Tensor& tokens, ScalarType input_dtype, const Arguments& arguments)
      : arguments_(arguments),
        layer_(*arguments.description),
        shape_(tokens.sizes()),
        input_dtype_(input_dtype) {
    TORCH_CHECK(
        tokens.dim() == 3 && arguments.tensors.size() == layer_.tensor_names.size(),
        "tileformer: a layer takes an input of three axes, and the tensors that it describes");
    const Options& options = arguments.options;
    const MaybeTensor& starts = arguments.starts[kOwn];
    problem_ = {.batch = starts ? starts->numel() - 1 : tokens.size(layer_.batch_first ? 0 : 1),
                .packed = starts.has_value(),
                .width = tokens.size(2),
                .description = arguments.description,
                .autocast = options.autocast_dtype
                                ? std::optional(kernel_dtype(*options.autocast_dtype))
                                : std::nullopt,
                .attention = options.attention,
                .returns_keys = options.returns_keys,
                .gpu = current_gpu(),
                .part = arguments.part};
    take_side(kOwn, tokens, input_dtype);
    TORCH_CHECK(arguments.seed || layer_.seeds == 0, "tileformer: dropout needs a seed");
    give(kSeed, dense(arguments.seed), at::kLong);
    for (int block = 0; block < problem_.block_count(); ++block) take_block(block);
  }

  Problem& problem() { return problem_; }

  void give(int tag, Tensor tensor, ScalarType dtype) {
    addresses_.at(tag) = address(tensor, dtype);
    given_.at(tag) = std::move(tensor);
  }

  Gradients run(const Plan& plan, bool may_replay = true) && {
    (may_replay ? run_or_replay : layer::run)(plan, *this, current_queue());
    return std::move(results_);
  }

 private:
  void take_side(Side side, const Tensor& tokens, ScalarType dtype) {
    const Tensor starts = dense(arguments_.starts.at(side));
    TORCH_CHECK(starts.defined() ? starts.numel() == problem_.batch + 1 : !problem_.packed,
                "tileformer: the input and the memory must be packed alike");
    check_device(starts, "the sequences' offsets");
    give(tag_for(kStarts, side), starts, at::kInt);
    problem_.sides.at(side) = {.count = row_count(tokens),
                               .length = problem_.packed ? arguments_.options.longest.at(side)
                                                         : tokens.size(layer_.batch_first ? 1 : 0),
                               .dtype = kernel_dtype(dtype),
                               .causal = arguments_.options.causal.at(side)};
  }

  void take_memory() {
    if (const std::optional<int64_t> length = arguments_.held_tokens) {
      problem_.sides[kOfMemory] = {problem_.batch * *length, *length, problem_.branch_dtype()};
      return;
    }
    const Tensor memory = or_absent(arguments_.extra(kMemory));
    TORCH_CHECK(memory.defined() && memory.dim() == 3,
                "tileformer: cross-attention needs a memory with as many axes as the input");
    at::DimVector sizes(shape_);
    const int along = problem_.packed || layer_.batch_first ? 1 : 0;
    sizes[along] = memory.size(along);
    check_shape(memory, "memory", sizes);
    check_device(memory, "memory");
    if (!problem_.autocast) check_dtype(memory, "memory", input_dtype_);
    take_side(kOfMemory, memory, memory.scalar_type());
    give(kMemory, dense(memory), memory.scalar_type());
  }

  void take_rotation(int64_t head_size) {
    const Tensor cos = or_absent(arguments_.extra(kCosines)),
                 sin = or_absent(arguments_.extra(kSines));
    TORCH_CHECK(cos.defined() && sin.defined(), "tileformer: a rotation needs cosines and sines");
    TORCH_CHECK(cos.dim() == 3 && (cos.size(0) == 1 || cos.size(0) == shape_[0]) &&
                    cos.size(1) == shape_[1] && cos.size(2) % 2 == 0 && cos.size(2) <= head_size,
                "tileformer: the cosines have shape ", cos.sizes(), ", but must be [1 or ",
                shape_[0], ", ", shape_[1], ", an even size up to ", head_size, "]");
    check_shape(sin, "the sines", cos.sizes());
    check_dtype(sin, "the sines", cos.scalar_type());
    check_device(cos, "the cosines");
    check_device(sin, "the sines");
    problem_.rotation = {cos.size(0) * cos.size(1), cos.size(2), dtype_of(cos)};
    give(kCosines, dense(cos), cos.scalar_type());
    give(kSines, dense(sin), cos.scalar_type());
  }

  int64_t inner_width(const Block& block) const {
    if (const Attention* attention = block.attention()) {
      if (attention->head_size) return attention->heads * *attention->head_size;
      TORCH_CHECK(problem_.width % attention->heads == 0, "tileformer: an input of shape ", shape_,
                  " cannot be split into ", attention->heads, " heads");
      return problem_.width;
    }
    const Tensor& first = arguments_.tensors[block.first.weights[0]];
    if (first.dim() != 2) return problem_.width;  // its check will say so
    const bool holds_both = block.is_gated() && block.first.weights.size() == 1;
    return first.size(block.first.transposed ? 1 : 0) / (holds_both ? 2 : 1);
  }

  void take_block(int index) {
    const Block& block = layer_.blocks[index];
    const Attention* attention = block.attention();
    const int64_t width = problem_.width,
                  inner = problem_.inner_widths.at(index) = inner_width(block);
    take_projection(block.first, problem_.shares_of(index), width);
    take_projection(block.last, {width}, inner);
    take_norm(block.norm, width);
    if (block.output_norm) take_norm(*block.output_norm, width);
    if (block.scale) take(*block.scale, {width}, check_dtype);
    if (attention == nullptr) return;
    for (const Norm& norm : attention->head_norms) take_norm(norm, inner / attention->heads);
    if (attention->rotates && problem_.part != Part::kAfterAttention)
      take_rotation(inner / attention->heads);
    key_widths_.at(side_of(block)) = attention->cross ? problem_.shares_of(index).width(1, 2)
                                                      : problem_.shares_of(index).total();
    const Side side = side_of(block);
    heads_.at(side) = attention->heads;
    if (attention->cross) take_memory();
    for (int m = 0; m < kMaskCount; ++m) {
      if (const MaybeTensor& given = arguments_.extra(mask_tag(side, m))) {
        const Tensor mask = resolved(*given);
        problem_.sides.at(side).masks.at(m) =
            layout_of_mask(mask, score_sizes(side), arguments_.options.true_keeps);
        give(mask_tag(side, m), mask, mask.scalar_type());
      }
    }
  }

  void take_norm(const Norm& norm, int64_t size) {
    for (const std::optional<int>& vector : {norm.weight, norm.bias}) {
      if (vector) take(*vector, {size}, check_norm_dtype);
    }
  }

  void take_projection(const Projection& projection, const Shares& shares, int64_t inputs) {
    for (int part = 0; part < std::ssize(projection.weights); ++part) {
      const int64_t each = shares.of_weight(projection, part);
      const int weight = projection.weights[part];
      take(weight, projection.transposed ? std::array{inputs, each} : std::array{each, inputs},
           check_dtype);
      if (!projection.transposed) result_rows_.at(weight) = shares.total();
      if (projection.biases.empty()) continue;
      if (const std::optional<int>& bias = projection.biases[part]) {
        take(*bias, {each}, check_dtype);
        result_rows_.at(*bias) = shares.total();
      }
    }
    // PEFT casts an adapter's input to whatever dtype it has.
    for (const Adapter& adapter : projection.adapters) {
      take(adapter.down, {adapter.rank, inputs}, nullptr);
      take(adapter.up, {shares.of_weight(projection, adapter.part), adapter.rank}, nullptr);
    }
  }

  void take(int index, at::IntArrayRef sizes, decltype(&check_dtype) check_beside_input) {
    const Tensor& tensor = arguments_.tensors[index];
    const char* name = layer_.tensor_names[index].c_str();
    check_shape(tensor, name, sizes);
    check_device(tensor, name);
    if (!problem_.autocast && check_beside_input != nullptr)
      check_beside_input(tensor, name, input_dtype_);
    problem_.dtypes.at(index) = dtype_of(tensor);
    result_rows_.at(index) = sizes[0];
    give(index, dense(tensor), tensor.scalar_type());
  }

  std::array<int64_t, 4> score_sizes(Side side) const {
    return {problem_.batch, heads_.at(side), problem_.sides[kOwn].length,
            problem_.sides.at(side).length};
  }

  void* acquire_tensor(const Allocation& allocation) override {
    const int tag = allocation.tag;
    if (allocation.kind == Allocation::Kind::kResult) {
      const Tensor& result = results_.at(tag) = allocate_result(allocation);
      return address(result, result.scalar_type());
    }
    const Tensor& given = given_.at(tag);
    TORCH_CHECK(given.defined() &&
                    (tag >= kFirstMask || std::cmp_greater_equal(given.nbytes(), allocation.bytes)),
                "tileformer: a layer's backward was not given what its forward saved");
    return addresses_.at(tag);
  }

  Tensor allocate_result(const Allocation& allocation) const {
    const int tag = allocation.tag;
    if (tag == kSaved) return allocate({allocation.bytes}, at::kByte);
    const ScalarType dtype = scalar_type(allocation.dtype);
    for (const Side side : {kOwn, kOfMemory}) {
      if (tag == tag_for(kScoreGradient, side)) return allocate_scores(score_sizes(side), dtype);
      if (tag == tag_for(kKeys, side)) {
        return allocate_rows(given_.at(side == kOwn ? kInput : kMemory), key_widths_.at(side),
                             dtype);
      }
    }
    at::DimVector sizes(tag < kMostTensors || tag >= kFirstMask ? given_.at(tag).sizes() : shape_);
    if (tag < kMostTensors) sizes[0] = result_rows_.at(tag);
    return allocate(sizes, dtype);
  }

  const Arguments& arguments_;
  const Description& layer_;
  at::IntArrayRef shape_;
  ScalarType input_dtype_;
  std::array<int64_t, kSideCount> heads_{};
  std::array<int64_t, kSideCount> key_widths_{};  // of what is returned
  Problem problem_;
  std::array<Tensor, kTagCount> given_;
  std::array<void*, kTagCount> addresses_{};
  std::array<int64_t, kMostTensors> result_rows_{};  // of a gradient, with all of its parts
  Gradients results_;
};

}  // namespace tileformer::layer
