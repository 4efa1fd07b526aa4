// All that a layer's plans depend on. Equal problems have equal plans.
#pragma once

#include <memory>
#include <optional>

#include "layer/description.h"
#include "layer/steps/attention.h"

namespace tileformer::layer {

constexpr int kMostBlocks = kDropoutSites / 2;
constexpr int kMostTensors = 16;

// The tags of a plan's allocations. Those below kMostTensors are the description's tensors if they
// are given, and their gradients if they are results. A projection's parts have one gradient, under
// the first part's tag.
enum Tag : uint8_t {
  kInput = kMostTensors,  // or its gradient
  kOutput,                // likewise
  kSaved,
  kSeed,
  kStarts,
  kScoreGradient,  // from materialised attention, in place of the masks' own
  kFirstMask,      // or its gradient
  kTagCount = kFirstMask + kMaskCount
};

struct Problem {
  int64_t tokens = 0;
  int64_t batch = 0;
  int64_t length = 0;   // the longest, for packed tokens
  bool packed = false;  // if so, positions in the masks count within each sequence
  int64_t width = 0;
  std::array<int64_t, kMostBlocks> inner_widths{};  // the inputs of each block's last projection
  std::shared_ptr<const Description> description;
  DType input_dtype = DType::kFloat32;
  std::optional<DType> autocast;
  std::array<DType, kMostTensors> dtypes{};
  AttentionKind attention = AttentionKind::kMaterialised;
  bool causal = false;
  std::array<std::optional<MaskLayout>, kMaskCount> masks;
  Gpu gpu;

  // Of the GEMMs' operands.
  DType branch_dtype() const { return autocast.value_or(input_dtype); }

  // Autocast runs norms in float32, and a sum takes the wider of its terms' types.
  DType stream_dtype() const {
    const bool stays = !autocast || (description->norm_first && *autocast == input_dtype);
    return stays ? input_dtype : DType::kFloat32;
  }

  bool is_mixed() const { return branch_dtype() != stream_dtype(); }
  bool is_tiled() const { return attention != AttentionKind::kMaterialised; }

  // Of a block's first projection.
  int64_t outputs_of_first(int block) const {
    const bool attends = std::holds_alternative<Attention>(description->blocks[block].inner);
    return inner_widths.at(block) * (attends ? 3 : 1);
  }

  bool operator==(const Problem&) const = default;
};

// A layer's `count` arguments are its input, its tensors, and both masks.
constexpr size_t tag_of_argument(size_t index, size_t count) {
  if (index == 0) return kInput;
  return index + kMaskCount < count ? index - 1 : kTagCount - (count - index);
}

struct Wanted {
  std::bitset<kTagCount> gradients;  // by tag
  bool spends_saved = false;         // nobody will read the saved tensors again

  static Wanted of(const std::vector<bool>& by_argument, bool spends_saved) {
    Wanted wanted{.spends_saved = spends_saved};
    for (size_t i = 0; i < by_argument.size(); ++i)
      wanted.gradients[tag_of_argument(i, by_argument.size())] = by_argument[i];
    return wanted;
  }

  bool any_mask() const { return gradients[kFirstMask] || gradients[kFirstMask + 1]; }
  bool operator==(const Wanted&) const = default;
};

Plan plan_forward(const Problem& problem, bool saves);
Plan plan_backward(const Problem& problem, const Wanted& wanted);

}  // namespace tileformer::layer
