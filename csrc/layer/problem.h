// All that a layer's plans depend on. Equal problems have equal plans.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <optional>

#include "kernels/decode/cache_rows.h"
#include "layer/description.h"
#include "layer/steps/attention.h"

namespace tileformer::layer {

// The tokens that attention takes its keys from: the layer's own, or the memory's.
enum Side : uint8_t { kOwn, kOfMemory, kSideCount };

inline Side side_of(const Block& block) { return block.is_cross() ? kOfMemory : kOwn; }

// The tags of a plan's allocations. Those below kMostTensors are the description's tensors if they
// are given, and their gradients if they are results. A projection's parts have one gradient, under
// the first part's tag. "By side" is the first of one for each.
enum Tag : uint8_t {
  kInput = kMostTensors,  // or its gradient
  kOutput,                // likewise
  kSaved,
  kSeed,
  kContext,
  kCacheKeys,
  kCacheValues,
  kLengths,
  kArrivals,
  kCentres,
  kHeldKeys,
  kHeldValues,
  kStarts,                                   // by side
  kKeys = kStarts + kSideCount,              // by side: those that are returned, or their gradient
  kScoreGradient = kKeys + kSideCount,       // by side: materialised attention's, for the masks'
  kFirstMask = kScoreGradient + kSideCount,  // or its gradient
  kCosines = kFirstMask + kSideCount * kMaskCount,
  kSines,
  kMemory,  // or its gradient
  kTagCount
};

constexpr int tag_for(Tag first, Side side) { return int{first} + int{side}; }
constexpr int mask_tag(Side side, int mask) { return kFirstMask + side * kMaskCount + mask; }

// A side's tokens, and how attention sees them.
struct Tokens {
  int64_t count = 0;
  int64_t length = 0;  // the longest, if they are packed
  DType dtype = DType::kFloat32;
  bool causal = false;
  std::array<std::optional<MaskLayout>, kMaskCount> masks;

  bool operator==(const Tokens&) const = default;
};

// The widths of what a projection gives side by side: the query, the key and the value; a gate and
// its other half; or just one. It has one weight for all of these, or one for each.
class Shares {
 public:
  Shares(std::initializer_list<int64_t> widths) {
    std::partial_sum(widths.begin(), widths.end(), starts_.begin() + 1);
    total_ = starts_.at(widths.size());
  }

  int64_t start(int share) const { return starts_.at(share); }
  int64_t width(int first, int count = 1) const { return start(first + count) - start(first); }
  int64_t total() const { return total_; }

  int64_t of_weight(const Projection& projection, int part) const {
    return projection.weights.size() == 1 ? total_ : width(part);
  }

 private:
  std::array<int64_t, 4> starts_{};
  int64_t total_;
};

// What one GEMM of a projection gives: `count` of its shares from `first`.
struct Outputs {
  int first = 0;
  int count = 1;
  Side side = kOwn;

  bool has(const Projection& projection, int part) const {
    return projection.weights.size() == 1 || (part >= first && part < first + count);
  }
};

constexpr int kMostOutputs = 2;

// Of its first projection. They come together, unless their inputs differ.
inline std::vector<Outputs> outputs_of(const Block& block) {
  if (block.attention() == nullptr) return {{0, block.is_gated() ? 2 : 1, kOwn}};
  if (block.is_cross()) return {{0, 1, kOwn}, {1, 2, kOfMemory}};
  return {{0, 3, kOwn}};
}

// Of the cosines, and of the sines.
struct RotationShape {
  int64_t rows = 0;
  int64_t size = 0;
  DType dtype = DType::kFloat32;

  bool operator==(const RotationShape&) const = default;
};

// A layer may be cut in two around its first block's attention, for a caller that has the keys.
enum class Part : uint8_t { kWhole, kBeforeAttention, kAfterAttention };

// Of the cache that a layer's first block adds its keys to, and attends over. See CacheWrite.
struct CacheShape {
  decode::RowFormat format{};
  DType dtype = DType::kBFloat16;
  int64_t capacity = 0;
  std::array<int64_t, 3> strides{};  // of the keys and of the values, as in decode::Rows
  bool rotates = false;
  bool centres = false;
  bool wraps = false;

  bool operator==(const CacheShape&) const = default;
};

struct Problem {
  int64_t batch = 0;
  bool packed = false;  // on both sides; if so, positions in the masks count within each sequence
  std::array<Tokens, kSideCount> sides;
  int64_t width = 0;
  std::array<int64_t, kMostBlocks> inner_widths{};  // the inputs of each block's last projection
  std::shared_ptr<const Description> description;
  std::optional<DType> autocast;
  std::array<DType, kMostTensors> dtypes{};
  AttentionKind attention = AttentionKind::kMaterialised;
  bool returns_keys = false;  // each attention's last outputs, which hold its keys and values
  Gpu gpu;
  RotationShape rotation;
  Part part = Part::kWhole;
  std::optional<CacheShape> cache;
  DType context_dtype = DType::kFloat32;                 // of the one that is given
  std::array<std::array<int64_t, 3>, 2> held_strides{};  // as in Heads: of keys, and of values

  // Then it is batch first, has no backward, and is given a memory's keys in place of its tokens.
  bool is_cached() const { return part != Part::kWhole || cache; }

  int block_count() const {
    return part == Part::kBeforeAttention ? 1 : static_cast<int>(description->blocks.size());
  }

  int64_t tokens() const { return sides[kOwn].count; }
  DType input_dtype() const { return sides[kOwn].dtype; }

  // Of the GEMMs' operands.
  DType branch_dtype() const { return autocast.value_or(input_dtype()); }

  // Autocast runs norms in float32, and a sum or a product takes the wider of its terms' types.
  DType stream_dtype() const {
    if (!autocast) return input_dtype();
    const bool stays = description->norm_first && *autocast == input_dtype() &&
                       std::ranges::all_of(description->blocks, [&](const Block& block) {
                         return !block.scale || dtypes.at(*block.scale) == *autocast;
                       });
    return stays ? input_dtype() : DType::kFloat32;
  }

  bool is_mixed() const { return branch_dtype() != stream_dtype(); }
  bool is_tiled() const { return attention != AttentionKind::kMaterialised; }

  // Of a block's first projection.
  Shares shares_of(int index) const {
    const Block& block = description->blocks[index];
    const int64_t inner = inner_widths.at(index);
    if (const Attention* attention = block.attention()) {
      const int64_t keys = inner / attention->heads * attention->key_heads;
      return {inner, keys, keys};
    }
    return block.is_gated() ? Shares{inner, inner} : Shares{inner};
  }

  bool operator==(const Problem&) const = default;
};

// A layer's `count` arguments are its input, its tensors, and these: the masks, the rotation
// and the memory.
constexpr size_t kExtraCount = kTagCount - kFirstMask;

constexpr size_t tag_of_argument(size_t index, size_t count) {
  if (index == 0) return kInput;
  return index + kExtraCount < count ? index - 1 : kTagCount - (count - index);
}

struct Wanted {
  std::bitset<kTagCount> gradients;  // by tag; for returned keys, whether theirs is given
  bool spends_saved = false;         // nobody will read the saved tensors again

  static Wanted of(const std::vector<bool>& by_argument, bool spends_saved) {
    Wanted wanted{.spends_saved = spends_saved};
    for (size_t i = 0; i < by_argument.size(); ++i)
      wanted.gradients[tag_of_argument(i, by_argument.size())] = by_argument[i];
    return wanted;
  }

  bool any_mask(Side side) const {
    return gradients[mask_tag(side, 0)] || gradients[mask_tag(side, 1)];
  }
  bool operator==(const Wanted&) const = default;
};

Plan plan_forward(const Problem& problem, bool saves);
Plan plan_backward(const Problem& problem, const Wanted& wanted);

// For a cached problem, `plan_forward` gives this plan where it can.
bool has_few_tokens(const Problem& problem);
Plan plan_few_tokens(const Problem& problem);

}  // namespace tileformer::layer
