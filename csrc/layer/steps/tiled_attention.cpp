#include <algorithm>
#include <limits>

#include "kernels/attention/attention.h"
#include "kernels/attention/hopper/hopper.h"
#include "kernels/attention/portable/float32/float32.h"
#include "kernels/transform/head_padding.h"
#include "layer/steps/attention.h"

namespace tileformer::layer {
namespace {

int extent(int64_t size) {
  constexpr int64_t kLargest = std::numeric_limits<int>::max() / 2;  // kernels count a tile past it
  if (size <= kLargest) return static_cast<int>(size);
  throw std::runtime_error("tileformer: attention got an axis of " + std::to_string(size) +
                           " elements, but takes at most " + std::to_string(kLargest));
}

// Heads as the kernels can address them. The 16-bit ones take only rows of whole, aligned vectors,
// so other rows have a stand-in that is padded with zeros.
class Staged {
 public:
  Staged(Planner& planner, const Heads& heads, bool is_read) : own_(heads), used_(heads) {
    const auto& [batch, count, length, size] = heads.sizes;
    const int64_t steps = size | heads.strides[0] | heads.strides[1] | heads.strides[2];
    const bool aligned = steps % kTiledHeadMultiple == 0 && heads.buffer.offset % kVectorBytes == 0;
    if (aligned || heads.buffer.dtype == DType::kFloat32) return;
    const int64_t padded = round_up(size, kTiledHeadMultiple);
    used_ = Heads::contiguous(
        planner.temporary("padded heads", batch * count * length, padded, heads.buffer.dtype),
        {batch, count, length, padded});
    if (is_read) copy(planner, true);
  }

  void write_back(Planner& planner) const {
    if (used_.buffer.id != own_.buffer.id) copy(planner, false);
  }

  int size() const { return extent(used_.sizes[3]); }
  HeadTensor read(Launcher& at, DType dtype) const { return view(at.read(used_.buffer, dtype)); }
  HeadTensor write(Launcher& at, DType dtype) const { return view(at.write(used_.buffer, dtype)); }

 private:
  HeadTensor view(void* data) const {
    return {data, used_.strides[0], used_.strides[1], used_.strides[2]};
  }

  void copy(Planner& planner, bool pads) const {
    planner.add("head padding", [*this, pads](Launcher& at) {
      const DType dtype = own_.buffer.dtype;
      at.launch(pads ? launch_pad_heads : launch_unpad_heads,
                HeadPaddingParams{
                    own_.sizes[0], own_.sizes[1], own_.sizes[2], extent(own_.sizes[3]), size(),
                    pads ? at.read(own_.buffer, dtype) : at.write(own_.buffer, dtype),
                    own_.strides[0], own_.strides[1], own_.strides[2],
                    pads ? at.write(used_.buffer, dtype) : at.read(used_.buffer, dtype)});
    });
  }

  Heads own_;
  Heads used_;
};

// What both passes give their kernels, but for the output and the statistics.
class Inputs {
 public:
  Inputs(Planner& planner, const Scores& scores, const AttentionTensors& t)
      : scores_(scores),
        query_(planner, t.query, true),
        key_(planner, t.key, true),
        value_(planner, t.value, true),
        sizes_{.dtype = t.query.buffer.dtype,
               .batch = extent(scores.batch),
               .heads = extent(scores.heads),
               .heads_per_key_head = scores.heads == 0 ? 1 : extent(scores.heads / t.key.sizes[1]),
               .head_size = query_.size(),
               .value_size = value_.size(),
               .queries = {extent(scores.queries), nullptr, extent(t.query.sizes[2])},
               .keys = {extent(scores.keys), nullptr, extent(t.key.sizes[2])},
               .scale = static_cast<float>(scores.scale)} {
    summarise_masks(planner);
  }

  const AttentionParams& sizes() const { return sizes_; }

  // TMA cannot describe an empty tensor, so the portable kernels write the zeros of those problems.
  // They also serve a kind that was chosen on another GPU, as in a traced graph.
  bool runs_on_hopper(const Gpu& gpu) const {
    const AttentionParams& p = sizes_;
    return scores_.kind == AttentionKind::kHopper && gpu.tuning().has_hopper_kernels &&
           p.dtype != DType::kFloat32 &&
           std::min(
               {p.batch, p.heads, p.queries.length, p.keys.length, p.head_size, p.value_size}) > 0;
  }

  AttentionParams params(Launcher& at) const {
    AttentionParams p = sizes_;
    p.queries.starts = p.keys.starts = at.read<int32_t>(scores_.starts);
    p.query = query_.read(at, p.dtype), p.key = key_.read(at, p.dtype),
    p.value = value_.read(at, p.dtype);
    p.masking = scores_.masking(at);
    for (int m = 0; m < kMaskCount; ++m) p.summaries[m].cells = at.read<uint8_t>(cells_.at(m));
    p.dropout = at.dropout(scores_.dropout);
    return p;
  }

 private:
  void summarise_masks(Planner& planner) {
    Accesses unused;
    Launcher without_addresses(unused);
    sizes_.masking = scores_.masking(without_addresses);
    for (int m = 0; m < kMaskCount; ++m) {
      if (!scores_.masks.at(m).buffer) continue;
      const MaskSummary& s = sizes_.summaries[m] = mask_summary_shape(sizes_, m);
      cells_.at(m) = planner.scratch("mask summary",
                                     size_t{1} * s.batch * s.heads * s.query_cells * s.key_cells);
    }
    if (!cells_[0] && !cells_[1]) return;
    planner.add("mask summaries", [p = sizes_, scores = scores_, cells = cells_](Launcher& at) {
      AttentionParams params = p;
      params.masking = scores.masking(at);
      for (int m = 0; m < kMaskCount; ++m)
        params.summaries[m].cells = at.write<uint8_t>(cells.at(m));
      at.launch(launch_mask_summaries, params);
    });
  }

  Scores scores_;
  Staged query_;
  Staged key_;
  Staged value_;
  AttentionParams sizes_;
  std::array<Buffer, kMaskCount> cells_;
};

void launch_portable_backward(AttentionBackwardParams params, void* scratch, cudaStream_t stream) {
  params.query_terms = static_cast<QueryTerms*>(scratch);
  portable::launch_query_gradient(params, stream);
  portable::launch_key_gradient(params, stream);
}

}  // namespace

Masking Scores::masking(Launcher& at) const {
  Masking masking{.causal = causal};
  for (int m = 0; m < kMaskCount; ++m) {
    const auto& [buffer, layout] = masks.at(m);
    masking.masks[m] = {at.read(buffer, buffer.dtype),
                        layout.kind,
                        layout.strides[0],
                        layout.strides[1],
                        layout.strides[2],
                        layout.strides[3]};
  }
  return masking;
}

int64_t softmax_statistics_width() { return sizeof(SoftmaxStatistics) / sizeof(float); }

void attend_tiled(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                  const Buffer& statistics) {
  const Inputs inputs(planner, scores, tensors);
  const Staged out(planner, tensors.out, false);
  const bool on_hopper = inputs.runs_on_hopper(planner.gpu());
  const Buffer counter = planner.scratch("counter", on_hopper ? hopper::kCounterBytes : 0);
  planner.add("attention", [=](Launcher& at) {
    AttentionParams p = inputs.params(at);
    p.out = out.write(at, p.dtype);
    p.statistics = at.write<SoftmaxStatistics>(statistics);
    if (on_hopper) return at.launch(hopper::launch_forward, p, at.write(counter));
    at.launch(
        p.dtype == DType::kFloat32 ? portable::float32::launch_forward : portable::launch_forward,
        p);
  });
  out.write_back(planner);
}

void differentiate_tiled(Planner& planner, const Scores& scores, const AttentionTensors& tensors,
                         const Buffer& statistics, const AttentionTensors& gradients) {
  const Inputs inputs(planner, scores, tensors);
  const Staged out(planner, tensors.out, true), grad_out(planner, gradients.out, true);
  const std::array results{Staged(planner, gradients.query, false),
                           Staged(planner, gradients.key, false),
                           Staged(planner, gradients.value, false)};

  const Gpu& gpu = planner.gpu();
  const bool on_hopper = inputs.runs_on_hopper(gpu),
             is_float32 = inputs.sizes().dtype == DType::kFloat32;
  const hopper::BackwardSchedule schedule{
      gpu.multiprocessors, static_cast<size_t>(gpu.tuning().cached_attention_sums), gpu.repeatable};
  const Buffer scratch = planner.scratch(
      "attention scratch", on_hopper    ? hopper::backward_scratch_bytes(inputs.sizes(), schedule)
                           : is_float32 ? portable::float32::backward_scratch_bytes(inputs.sizes())
                                        : sizeof(QueryTerms) * scores.rows());
  planner.add("attention gradient", [=](Launcher& at) {
    AttentionParams p = inputs.params(at);
    p.out = out.read(at, p.dtype);
    p.statistics = at.read<SoftmaxStatistics>(statistics);
    const AttentionBackwardParams params{
        p, grad_out.read(at, p.dtype), results[0].write(at, p.dtype), results[1].write(at, p.dtype),
        results[2].write(at, p.dtype)};
    void* const room = at.write(scratch);
    if (on_hopper) return at.launch(hopper::launch_backward, params, schedule, room);
    if (!is_float32) return at.launch(launch_portable_backward, params, room);
    at.launch(portable::float32::launch_backward, params, schedule.repeatable, room);
  });
  for (const Staged& result : results) result.write_back(planner);
}

}  // namespace tileformer::layer
