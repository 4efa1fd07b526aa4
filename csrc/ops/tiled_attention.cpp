#include "ops/tiled_attention.h"

#include <ATen/Context.h>

#include <algorithm>
#include <limits>

#include "kernels/attention/attention.h"
#include "kernels/attention/hopper/hopper.h"
#include "kernels/attention/portable/float32/float32.h"
#include "ops/gpu.h"

namespace tileformer {
namespace {

// Leaves room for the kernels to count a tile past the end.
constexpr int64_t kLargestExtent = std::numeric_limits<int>::max() / 2;

int extent(int64_t size) {
  TORCH_CHECK(size <= kLargestExtent, "tileformer: attention got an axis of ", size,
              " elements, but takes at most ", kLargestExtent);
  return static_cast<int>(size);
}

// The 16-bit kernels take rows of whole 16-byte vectors, and the float32 kernels any rows.
bool takes_any_rows(const Tensor& tensor) { return tensor.scalar_type() == at::kFloat; }

int64_t padded_size(const Tensor& tensor) {
  return takes_any_rows(tensor) ? tensor.size(3) : round_up(tensor.size(3), kTiledHeadMultiple);
}

// A tensor as the kernels can address it: itself if they take its rows, otherwise a stand-in whose
// rows are padded with zeros.
class Staged {
 public:
  static Staged input(const Tensor& tensor) {
    Staged staged(tensor);
    if (staged.has_stand_in()) staged.storage_.zero_().narrow(3, 0, tensor.size(3)).copy_(tensor);
    return staged;
  }

  static Staged output(const Tensor& tensor) { return Staged(tensor); }

  void write_back() const {
    if (has_stand_in()) tensor_.copy_(storage_.narrow(3, 0, tensor_.size(3)));
  }

  HeadTensor view(DType dtype) const {
    return {address(storage_, dtype), storage_.stride(0), storage_.stride(1), storage_.stride(2)};
  }

 private:
  explicit Staged(const Tensor& tensor) : tensor_(tensor), storage_(tensor) {
    const int64_t steps = tensor.size(3) | tensor.stride(0) | tensor.stride(1) | tensor.stride(2);
    const bool aligned = steps % kTiledHeadMultiple == 0 && is_aligned(tensor);
    if ((aligned || takes_any_rows(tensor)) && tensor.stride(3) == 1 && !is_lazy(tensor)) return;
    storage_ = allocate_rows(tensor, padded_size(tensor), tensor.scalar_type());
  }

  bool has_stand_in() const { return !storage_.is_same(tensor_); }

  Tensor tensor_;
  Tensor storage_;
};

// The forward's parameters, with the tensors that they point into.
class Problem {
 public:
  Problem(const HeadTensors& tensors, Staged out, const AttentionSetting& setting,
          const Tensor& statistics)
      : query_(Staged::input(tensors.query)),
        key_(Staged::input(tensors.key)),
        value_(Staged::input(tensors.value)),
        out_(std::move(out)),
        params_{
            .dtype = dtype_of(tensors.query),
            .batch = extent(setting.score_sizes[0]),
            .heads = extent(tensors.query.size(1)),
            .heads_per_key_head = group_size(tensors),
            .head_size = extent(padded_size(tensors.query)),
            .value_size = extent(padded_size(tensors.value)),
            .queries = {extent(setting.score_sizes[2]), setting.starts,
                        extent(tensors.query.size(2))},
            .keys = {extent(setting.score_sizes[3]), setting.starts, extent(tensors.key.size(2))},
            .query = query_.view(dtype_of(tensors.query)),
            .key = key_.view(dtype_of(tensors.query)),
            .value = value_.view(dtype_of(tensors.query)),
            .out = out_.view(dtype_of(tensors.query)),
            .scale = static_cast<float>(setting.scale),
            .masking = setting.masking,
            .dropout = setting.dropout,
            .statistics = pointer_to<SoftmaxStatistics, float>(statistics)} {
    summarise_masks();
  }

  const AttentionParams& params() const { return params_; }
  const Staged& out() const { return out_; }

 private:
  static int group_size(const HeadTensors& tensors) {
    return tensors.query.size(1) == 0 ? 1 : extent(tensors.query.size(1) / tensors.key.size(1));
  }

  void summarise_masks() {
    for (int m = 0; m < kMaskCount; ++m) {
      if (params_.masking.masks[m].data == nullptr) continue;
      MaskSummary& summary = params_.summaries[m] = mask_summary_shape(params_, m);
      cells_.at(m) = allocate(
          {summary.batch, summary.heads, summary.query_cells, summary.key_cells}, at::kByte);
      summary.cells = pointer_to<uint8_t>(cells_.at(m));
    }
    launch_mask_summaries(params_, current_stream());
  }

  Staged query_;
  Staged key_;
  Staged value_;
  Staged out_;
  AttentionParams params_;
  std::array<Tensor, kMaskCount> cells_;
};

Tensor allocate_statistics(const AttentionSetting& setting) {
  const auto [batch, heads, queries, keys] = setting.score_sizes;
  return allocate({batch, heads, queries, sizeof(SoftmaxStatistics) / sizeof(float)}, at::kFloat);
}

// TMA cannot describe an empty tensor, so the portable kernels write the zeros of those problems.
// They also serve a kind that was chosen on another GPU, as in a traced graph.
bool runs_on_hopper(const AttentionSetting& setting, const AttentionParams& p) {
  return setting.kind == AttentionKind::kHopper && on_hopper() &&
         std::min({p.batch, p.heads, p.queries.length, p.keys.length, p.head_size, p.value_size}) >
             0;
}

Tensor allocate_scratch(size_t bytes) {
  return bytes == 0 ? Tensor() : allocate({static_cast<int64_t>(bytes)}, at::kByte);
}

void launch_forward(const AttentionSetting& setting, const AttentionParams& params) {
  if (params.dtype == DType::kFloat32) {
    return portable::float32::launch_forward(params, current_stream());
  }
  if (!runs_on_hopper(setting, params)) return portable::launch_forward(params, current_stream());
  const Tensor scratch = allocate_scratch(hopper::forward_scratch_bytes(params));
  hopper::launch_forward(params, address(scratch, at::kByte), current_stream());
}

void launch_backward(const AttentionSetting& setting, AttentionBackwardParams params) {
  const AttentionParams& p = params.forward;
  const bool repeatable = at::globalContext().deterministicAlgorithms();
  if (p.dtype == DType::kFloat32) {
    const Tensor scratch = allocate_scratch(portable::float32::backward_scratch_bytes(p));
    return portable::float32::launch_backward(params, repeatable, address(scratch, at::kByte),
                                              current_stream());
  }
  if (runs_on_hopper(setting, p)) {
    const Tensor scratch = allocate_scratch(hopper::backward_scratch_bytes(p, repeatable));
    return hopper::launch_backward(params, repeatable, address(scratch, at::kByte),
                                   current_stream());
  }
  const Tensor terms = allocate_scratch(sizeof(QueryTerms) * p.batch * p.heads * p.queries.length);
  params.query_terms = pointer_to<QueryTerms, uint8_t>(terms);
  portable::launch_query_gradient(params, current_stream());
  portable::launch_key_gradient(params, current_stream());
}

}  // namespace

Tensor tiled_forward(const HeadTensors& tensors, const AttentionSetting& setting, bool save) {
  Tensor statistics = save ? allocate_statistics(setting) : Tensor();
  const Problem problem(tensors, Staged::output(tensors.out), setting, statistics);
  launch_forward(setting, problem.params());
  problem.out().write_back();
  return statistics;
}

void tiled_backward(const HeadTensors& tensors, const Tensor& statistics,
                    const AttentionSetting& setting, const HeadTensors& gradients) {
  const Problem problem(tensors, Staged::input(tensors.out), setting, statistics);
  const Staged grad_out = Staged::input(gradients.out);
  const Staged grad_query = Staged::output(gradients.query);
  const Staged grad_key = Staged::output(gradients.key);
  const Staged grad_value = Staged::output(gradients.value);
  const DType dtype = problem.params().dtype;
  launch_backward(setting, {problem.params(), grad_out.view(dtype), grad_query.view(dtype),
                            grad_key.view(dtype), grad_value.view(dtype)});
  grad_query.write_back();
  grad_key.write_back();
  grad_value.write_back();
}

}  // namespace tileformer
