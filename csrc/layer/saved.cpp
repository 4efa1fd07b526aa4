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
  kScores,     // likewise, for each of `count` heads; the columns are the keys
};

// With `save_memory`, they go in this order until enough has gone.
enum class Recomputed : uint8_t { kCheaply, kByAttention, kByProjection, kNever };

struct Candidate {
  const char* name;
  int block;
  Buffer SavedBlock::*slot;
  Rows rows;
  int64_t count;  // of rows, or of rows for each of those
  int64_t columns;
  DType dtype;
  Recomputed recomputed;

  int64_t bytes_for_each() const { return count * columns * size_of(dtype); }
};

class Candidates {
 public:
  explicit Candidates(const Problem& problem) : p_(problem), branch_(problem.branch_dtype()) {
    for (block_ = 0; block_ < static_cast<int>(p_.description->blocks.size()); ++block_)
      add_block();
    if (p_.description->save_memory) drop_recomputable_tensors();
  }

  // The first is the input's copy, if that is kept.
  std::span<const Candidate> kept() const {
    return std::span(all_).subspan(saves_input_itself(p_) ? 1 : 0);
  }

 private:
  void add(const char* name, Buffer SavedBlock::*slot, int64_t columns, DType dtype,
           Recomputed recomputed = Recomputed::kNever, Rows rows = Rows::kTokens,
           int64_t count = 1) {
    all_.push_back({name, block_, slot, rows, count, columns, dtype, recomputed});
  }

  void add_block() {
    const Block& block = p_.description->blocks[block_];
    const int64_t inner = p_.inner_widths.at(block_);
    const auto* attention = std::get_if<Attention>(&block.inner);
    const bool narrow = attention == nullptr && is_narrow(p_.gpu, branch_, p_.width, inner);
    has_narrow_block_ |= narrow;

    const bool norm_first = p_.description->norm_first, follows_norm = norm_first || block_ > 0;
    if (norm_first) add("norm input", &SavedBlock::norm_input, p_.width, p_.stream_dtype());
    add("branch input", &SavedBlock::branch_input, p_.width, branch_,
        follows_norm && !narrow ? Recomputed::kCheaply : Recomputed::kNever);
    if (!norm_first) add("norm input", &SavedBlock::norm_input, p_.width, p_.stream_dtype());
    add("norm statistics", &SavedBlock::norm_statistics, norm_statistics_width(), DType::kFloat32);
    add_cast(block.first, &SavedBlock::first_weight, p_.outputs_of_first(block_), p_.width);
    add_cast(block.last, &SavedBlock::last_weight, p_.width, inner);

    if (attention != nullptr)
      return add_attention(attention->heads, inner, block.inner_dropout > 0);
    const bool gated = std::get<FeedForward>(block.inner).activation == Activation::kRelu;
    if (narrow) {
      if (gated) add("gates", &SavedBlock::gates, gate_words(inner), DType::kFloat32);
      return;
    }
    add("hidden", &SavedBlock::hidden, inner, branch_,
        gated ? Recomputed::kByProjection : Recomputed::kCheaply);
    if (!gated)
      add("product or slope", &SavedBlock::product_or_slope, inner, branch_,
          Recomputed::kByProjection);
  }

  // Weights that are only joined are joined again, which takes no longer than a cast.
  void add_cast(const Projection& projection, Buffer SavedBlock::*slot, int64_t rows,
                int64_t columns) {
    const bool is_cast =
        std::ranges::any_of(projection.weights, [&](int w) { return p_.dtypes.at(w) != branch_; });
    if (is_cast)
      add("cast weight", slot, columns, branch_, Recomputed::kCheaply, Rows::kFixed, rows);
  }

  void add_attention(int64_t heads, int64_t inner, bool drops) {
    // Whatever their share, the scores outgrow the rest at some length.
    const Recomputed results = p_.is_tiled() ? Recomputed::kByAttention : Recomputed::kCheaply;
    add("qkv", &SavedBlock::qkv, 3 * inner, branch_, Recomputed::kNever,
        p_.is_tiled() ? Rows::kTokens : Rows::kPositions);
    add("context", &SavedBlock::context, inner, branch_, results);
    if (p_.is_tiled()) {
      return add("softmax statistics", &SavedBlock::softmax, softmax_statistics_width(),
                 DType::kFloat32, results, Rows::kTokens, heads);
    }
    add("probabilities", &SavedBlock::softmax, 1, branch_, results, Rows::kScores, heads);
    if (drops)
      add("dropped probabilities", &SavedBlock::dropped_probs, 1, branch_, results, Rows::kScores,
          heads);
  }

  // By the bytes for each token. All others go anyway, and only raise the share.
  void drop_recomputable_tensors() {
    const auto spares_enough = [&](Recomputed also) {
      int64_t spared = 0, total = 0;
      for (const Candidate& c : all_) {
        if (c.rows == Rows::kFixed || c.rows == Rows::kScores) continue;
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
  int block_ = 0;
  bool has_narrow_block_ = false;  // which recomputes its hidden activations anyway
  std::vector<Candidate> all_;
};

Buffer shape_of(const Candidate& c, const Problem& p) {
  const int64_t each = c.rows == Rows::kFixed    ? 1
                       : c.rows == Rows::kTokens ? p.tokens
                                                 : p.batch * p.length;
  return {-1, each * c.count, c.rows == Rows::kScores ? score_pitch(p.length) : c.columns, c.dtype};
}

}  // namespace

bool saves_input_itself(const Problem& problem) {
  const bool norm_first = problem.description->norm_first;
  return problem.input_dtype == (norm_first ? problem.stream_dtype() : problem.branch_dtype());
}

SavedSize saved_size(const Problem& problem) {
  SavedSize size;
  const Candidates candidates(problem);
  for (const Candidate& c : candidates.kept()) {
    size.fixed += kBufferAlignment;
    (c.rows == Rows::kFixed    ? size.fixed
     : c.rows == Rows::kScores ? size.for_each_score
                               : size.for_each_token) += c.bytes_for_each();
  }
  return size;
}

Saved declare_saved(Planner& planner, const Problem& problem, Allocation::Kind kind,
                    const Buffer& input) {
  const Candidates candidates(problem);
  int64_t bytes = 0;  // with room to align each, so that the sum is as saved_size has it
  for (const Candidate& c : candidates.kept())
    bytes += shape_of(c, problem).bytes() + kBufferAlignment;
  const int allocation = planner.add_allocation(kind, kSaved, bytes);

  Saved saved;
  if (saves_input_itself(problem)) {
    (problem.description->norm_first ? saved[0].norm_input : saved[0].branch_input) = input;
  }
  int64_t offset = 0;
  for (const Candidate& c : candidates.kept()) {
    const Buffer shape = shape_of(c, problem);
    saved.at(c.block).*c.slot =
        planner.within(allocation, offset, c.name, shape.rows, shape.columns, shape.dtype);
    offset += round_up(shape.bytes(), kBufferAlignment);
  }
  return saved;
}

}  // namespace tileformer::layer
