// From a plan's buffers to the params of tiled attention's kernels.
#pragma once

#include "kernels/attention/attention.h"
#include "layer/steps/attention.h"

namespace tileformer::layer {

// Heads as the kernels can address them. The 16-bit ones take only rows of whole, aligned vectors,
// so other rows have a stand-in that is padded with zeros.
class Staged {
 public:
  Staged(Planner& planner, const Heads& heads, bool is_read);

  // A temporary with `count` heads for each of these.
  Staged in_parts(Planner& planner, int count) const;

  void write_back(Planner& planner) const;

  const Heads& used() const { return used_; }
  int size() const;
  HeadTensor read(Launcher& at, DType dtype) const { return view(at.read(used_.buffer, dtype)); }
  HeadTensor write(Launcher& at, DType dtype) const { return view(at.write(used_.buffer, dtype)); }

 private:
  HeadTensor view(void* data) const {
    return {data, used_.strides[0], used_.strides[1], used_.strides[2]};
  }

  void copy(Planner& planner, bool pads) const;

  Heads own_;
  Heads used_;
};

// What all passes give their kernels, but for the output and the statistics.
class TiledInputs {
 public:
  TiledInputs(Planner& planner, const Scores& scores, const AttentionTensors& tensors);

  const AttentionParams& sizes() const { return sizes_; }
  bool runs_on_hopper(const Gpu& gpu) const;
  AttentionParams params(Launcher& at) const;

 private:
  void summarise_masks(Planner& planner);

  Scores scores_;
  Staged query_;
  Staged key_;
  Staged value_;
  AttentionParams sizes_;
  std::array<Buffer, kMaskCount> cells_;
};

// Adds the steps for those that are wanted.
void differentiate_biases(Planner& planner, const Scores& scores, const TiledInputs& inputs,
                          const Staged& out, const Staged& grad_out, const Buffer& statistics,
                          const BiasGradients& gradients);

}  // namespace tileformer::layer
