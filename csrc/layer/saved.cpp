#include "layer/saved.h"

#include <algorithm>

#include "layer/steps/narrow_block.h"
#include "layer/steps/rows.h"

namespace tileformer::layer {
namespace {

// With `save_memory`, at least one part in so many is left out.
constexpr int kLeastSparedShare = 10;

enum class Rows : uint8_t {
  kFixed,
  kTokens,
  kPositions,  // the batch times the length, which for packed tokens is more
  kScores,     // the layer's positions, for each of `count` heads; the columns are the keys
};

// With `save_memory`, they go in this order until enough has gone.
enum class Recomputed : uint8_t { kCheaply, kByAttention, kByProjection, kNever };

struct Candidate {
  const char* name;
  Buffer* slot;
  int64_t columns;
  DType dtype;
  Recomputed recomputed = Recomputed::kNever;
  Rows rows = Rows::kTokens;
  int64_t count = 1;  // of rows, or of rows for each of those
  Side side = kOwn;   // whose tokens, positions or keys

  int64_t bytes_for_each() const { return count * columns * size_of(dtype); }
};

class Candidates {
 public:
  // Their slots are those of `saved`.
  Candidates(const Problem& problem, Saved& saved) : p_(problem), branch_(problem.branch_dtype()) {
    for (int block = 0; block < std::ssize(p_.description->blocks); ++block)
      add_block(block, saved.at(block));
    if (p_.description->save_memory) drop_recomputable_tensors();
  }

  // The first is the input's copy, if that is kept.
  std::span<const Candidate> kept() const {
    return std::span(all_).subspan(saves_input_itself(p_) ? 1 : 0);
  }

 private:
  void add(const Candidate& candidate) { all_.push_back(candidate); }

  // In FP8 alone if it is `scaled`.
  void add_operand(const char* name, Operand& slot, int64_t columns, std::optional<Scaled> scaled,
                   Recomputed recomputed) {
    if (!scaled) return add({name, &slot.plain, columns, branch_, recomputed});
    slot.fp8 = {columns, *scaled};
    add({name, &slot.fp8.storage, slot.fp8.words_a_row(), DType::kFloat32, recomputed});
  }

  static std::optional<Scaled> only_if(bool is_fp8, Scaled scaled) {
    return is_fp8 ? std::optional(scaled) : std::nullopt;
  }

  void add_block(int index, SavedBlock& saved) {
    const Block& block = p_.description->blocks[index];
    const int64_t inner = p_.inner_widths.at(index);
    const bool narrow = suits_narrow_kernels(p_, index);
    has_narrow_block_ |= narrow;

    const bool norm_first = p_.description->norm_first;
    const Candidate norm_input{"norm input", &saved.norm_input, p_.width, p_.stream_dtype()};
    if (norm_first) add(norm_input);
    // A norm's backward can write this one again. So it also makes way for a scaled branch.
    const bool is_needed = narrow || (!norm_first && index == 0);
    if (is_needed)
      add_operand("branch input", saved.branch_input, p_.width, {}, Recomputed::kNever);
    const auto by_row = only_if(block.first.reads_only_fp8(), Scaled::kByRow);
    if (block.first.learns() && !block.scale && (by_row || !is_needed))
      add_operand("branch input", saved.branch_input, p_.width, by_row, Recomputed::kCheaply);
    if (!norm_first) add(norm_input);
    add({"norm statistics", &saved.norm_statistics, norm_statistics_width(), DType::kFloat32});
    if (block.scale || block.output_norm) add({"branch", &saved.branch, p_.width, branch_});
    if (block.output_norm)
      add({"norm statistics", &saved.branch_statistics, norm_statistics_width(), DType::kFloat32});
    add_cast(block.first, &saved.first_weight, p_.shares_of(index).total(), p_.width);
    add_cast(block.last, &saved.last_weight, p_.width, inner);
    const std::vector<Outputs> outputs = outputs_of(block);
    for (size_t i = 0; i < outputs.size(); ++i) {
      add_reduced(block.first, outputs[i], &saved.first_reduced.at(i));
      add_exponent(block.first, &saved.first_exponents.at(i));
    }
    add_reduced(block.last, {}, &saved.last_reduced);
    add_exponent(block.last, &saved.last_exponent);

    if (block.attention() != nullptr) return add_attention(block, p_.shares_of(index), saved);
    if (block.is_gated()) {
      const auto scaled = only_if(gates_in_fp8(p_, index), Scaled::kByGroups);
      add_operand("product or slope", saved.gate_product, 2 * inner, scaled,
                  Recomputed::kByProjection);
      // From a plain product, the way back through the gate writes them again.
      if (scaled && block.last.learns())
        add_operand("hidden", saved.hidden, inner, scaled, Recomputed::kByProjection);
      return;
    }
    const bool is_relu = std::get<FeedForward>(block.inner).activation == Activation::kRelu;
    if (narrow) {
      if (is_relu) add({"gates", &saved.gates, gate_words(inner), DType::kFloat32});
      return;
    }
    const auto scaled = only_if(block.activates_in_fp8(), Scaled::kByGroups);
    if (is_relu)
      return add_operand("hidden", saved.hidden, inner, scaled, Recomputed::kByProjection);
    if (block.last.learns())
      add_operand("hidden", saved.hidden, inner, scaled, Recomputed::kCheaply);
    add({"product or slope", &saved.product_or_slope, inner, branch_, Recomputed::kByProjection});
  }

  // Weights that are only joined or transposed are so again, which takes no longer than a cast.
  void add_cast(const Projection& projection, Buffer* slot, int64_t rows, int64_t columns) {
    const bool is_cast =
        std::ranges::any_of(projection.weights, [&](int w) { return p_.dtypes.at(w) != branch_; });
    if (is_cast && !projection.fp8)
      add({"cast weight", slot, columns, branch_, Recomputed::kCheaply, Rows::kFixed, rows});
  }

  // Weights are quantised again, which keeps a byte for each out of the saved tensors.
  void add_exponent(const Projection& projection, Buffer* slot) {
    if (projection.fp8)
      add({"weight's scale", slot, 1, DType::kFloat32, Recomputed::kNever, Rows::kFixed});
  }

  void add_reduced(const Projection& projection, const Outputs& outputs, Buffer* slot) {
    int64_t ranks = 0;
    for (const Adapter& adapter : projection.adapters)
      ranks += outputs.has(projection, adapter.part) ? adapter.rank : 0;
    if (ranks > 0)
      add({"reduced input", slot, ranks, branch_, Recomputed::kNever, Rows::kTokens, 1,
           outputs.side});
  }

  void add_attention(const Block& block, const Shares& shares, SavedBlock& saved) {
    // Whatever their share, the scores and the memory's keys outgrow the rest at some length.
    const Recomputed results = p_.is_tiled() ? Recomputed::kByAttention : Recomputed::kCheaply;
    const bool has_norms = !block.attention()->head_norms.empty();
    for (size_t i = 0; const auto& [first, count, side] : outputs_of(block)) {
      const int64_t columns = shares.width(first, count);
      if (has_norms) {
        add({"qkv before its norms", &saved.before_head_norms.at(i), columns, branch_,
             Recomputed::kNever, Rows::kTokens, 1, side});
      }
      add({"qkv", &saved.projected.at(i++), columns, branch_,
           side == kOwn && !has_norms ? Recomputed::kNever : Recomputed::kCheaply,
           p_.is_tiled() ? Rows::kTokens : Rows::kPositions, 1, side});
    }
    add_operand("context", saved.context, shares.width(0), {}, results);
    if (block.last.fp8 && !block.last.frozen)
      add_operand("context in FP8", saved.context, shares.width(0), Scaled::kByRow,
                  Recomputed::kCheaply);
    const int64_t heads = block.attention()->heads;
    if (p_.is_tiled()) {
      return add({"softmax statistics", &saved.softmax, softmax_statistics_width(), DType::kFloat32,
                  results, Rows::kTokens, heads});
    }
    const Side side = side_of(block);
    add({"probabilities", &saved.softmax, 1, branch_, results, Rows::kScores, heads, side});
    if (block.inner_dropout > 0) {
      add({"dropped probabilities", &saved.dropped_probs, 1, branch_, results, Rows::kScores, heads,
           side});
    }
  }

  // By the bytes for each of the layer's tokens. All others go anyway, and only raise the share.
  void drop_recomputable_tensors() {
    const auto spares_enough = [&](Recomputed also) {
      int64_t spared = 0, total = 0;
      for (const Candidate& c : all_) {
        if (c.rows == Rows::kFixed || c.rows == Rows::kScores || c.side != kOwn) continue;
        total += c.bytes_for_each();
        if (c.recomputed == Recomputed::kCheaply || c.recomputed == also)
          spared += c.bytes_for_each();
      }
      return kLeastSparedShare * spared >= total;
    };
    Recomputed also = Recomputed::kCheaply;
    if (!has_narrow_block_ && !spares_enough(also)) {
      also = spares_enough(Recomputed::kByAttention) ? Recomputed::kByAttention
                                                     : Recomputed::kByProjection;
    }
    std::erase_if(all_, [&](const Candidate& c) {
      return c.recomputed == Recomputed::kCheaply || c.recomputed == also;
    });
  }

  const Problem& p_;
  DType branch_;
  bool has_narrow_block_ = false;  // which recomputes its hidden activations anyway
  std::vector<Candidate> all_;
};

Buffer shape_of(const Candidate& c, const Problem& p) {
  const Tokens& tokens = p.sides.at(c.side);
  if (c.rows == Rows::kScores)
    return {-1, p.batch * p.sides[kOwn].length * c.count, score_pitch(tokens.length), c.dtype};
  const int64_t each = c.rows == Rows::kFixed    ? 1
                       : c.rows == Rows::kTokens ? tokens.count
                                                 : p.batch * tokens.length;
  return {-1, each * c.count, c.columns, c.dtype};
}

}  // namespace

bool suits_narrow_kernels(const Problem& problem, int block) {
  const Block& b = problem.description->blocks[block];
  return b.attention() == nullptr && !b.is_gated() && !b.output_norm && !b.is_adapted() &&
         !b.first.fp8 && !b.first.transposed && !b.last.transposed &&
         is_narrow(problem.gpu, problem.branch_dtype(), problem.width,
                   problem.inner_widths.at(block));
}

bool gates_in_fp8(const Problem& problem, int block) {
  const Block& b = problem.description->blocks[block];
  return b.is_gated() && b.first.fp8 && !b.is_adapted() && b.first.biases.empty() &&
         b.inner_dropout == 0 && problem.inner_widths.at(block) % kFp8Group == 0;
}

bool saves_input_itself(const Problem& problem) {
  const bool norm_first = problem.description->norm_first;
  return problem.input_dtype() == (norm_first ? problem.stream_dtype() : problem.branch_dtype());
}

SavedSize saved_size(const Problem& problem) {
  SavedSize size;
  Saved unused;
  const Candidates candidates(problem, unused);
  for (const Candidate& c : candidates.kept()) {
    size.fixed += kBufferAlignment;
    (c.rows == Rows::kFixed    ? size.fixed
     : c.rows == Rows::kScores ? size.for_each_score.at(c.side)
                               : size.for_each_token.at(c.side)) += c.bytes_for_each();
  }
  return size;
}

Saved declare_saved(Planner& planner, const Problem& problem, Allocation::Kind kind,
                    const Buffer& input) {
  Saved saved;
  const Candidates candidates(problem, saved);
  int64_t bytes = 0;  // with room to align each, so that the sum is as saved_size has it
  for (const Candidate& c : candidates.kept())
    bytes += shape_of(c, problem).bytes() + kBufferAlignment;
  const int allocation = planner.add_allocation(kind, kSaved, bytes);

  if (saves_input_itself(problem)) {
    (problem.description->norm_first ? saved[0].norm_input : saved[0].branch_input.plain) = input;
  }
  int64_t offset = 0;
  for (const Candidate& c : candidates.kept()) {
    const Buffer shape = shape_of(c, problem);
    *c.slot = planner.within(allocation, offset, c.name, shape.rows, shape.columns, shape.dtype);
    offset += round_up(shape.bytes(), kBufferAlignment);
  }
  return saved;
}

}  // namespace tileformer::layer
