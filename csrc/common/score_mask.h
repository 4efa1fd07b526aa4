// Masks on attention scores [batch, heads, queries, keys], as softmax and tiled attention see them.
#pragma once

#include "common/integer.h"

namespace tileformer {

// A half-open range of queries or keys.
struct Span {
  int begin;
  int end;
};

enum class MaskKind : uint8_t { kTrueHides, kTrueKeeps, kFloat32, kBFloat16, kFloat16 };

// A strided view, read in place: an axis that the mask is shared along has stride 0.
struct ScoreMask {
  const void* data = nullptr;  // null when there is no mask
  MaskKind kind = MaskKind::kTrueHides;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  TILEFORMER_HOST_DEVICE bool is_bias() const { return kind >= MaskKind::kFloat32; }

  // Whether keys 2n and 2n + 1 can be read at once.
  TILEFORMER_HOST_DEVICE bool has_pairs() const {
    return key_stride == 1 && (batch_stride | head_stride | query_stride) % 2 == 0 &&
           reinterpret_cast<uintptr_t>(data) % (2 * sizeof(float)) == 0;
  }

  TILEFORMER_HOST_DEVICE int64_t head_offset(int64_t batch, int64_t head) const {
    return batch * batch_stride + head * head_stride;
  }
};

constexpr int kMaskCount = 2;  // a padding mask and a general one; their biases add up

// Query i sees the keys from i - left to i + right. With `aligns_last`, i is counted so that a
// sequence's last query has its last key's number.
struct Band {
  static constexpr int kUnbounded = 1 << 30;
  int left = kUnbounded;
  int right = kUnbounded;
  bool aligns_last = false;

  static constexpr Band causal_if(bool causal) { return {.right = causal ? 0 : kUnbounded}; }

  TILEFORMER_HOST_DEVICE bool is_bounded() const { return left < kUnbounded || right < kUnbounded; }
  bool operator==(const Band&) const = default;
};

// A band on one sequence. Its sums stay in range for any length below kUnbounded.
class BandLimits {
 public:
  TILEFORMER_HOST_DEVICE BandLimits(const Band& band, int queries, int keys)
      : band_(band), queries_(queries), keys_(keys) {}

  TILEFORMER_HOST_DEVICE int queries() const { return queries_; }
  TILEFORMER_HOST_DEVICE int keys() const { return keys_; }

  // Queries from `first_query` on see no key before this one.
  TILEFORMER_HOST_DEVICE int first_key(int first_query) const {
    return larger(first_query + lowest(), 0);
  }

  // Queries before `end_query` see no key from here on.
  TILEFORMER_HOST_DEVICE int end_key(int end_query) const {
    return larger(smaller(end_query, keys_ - highest()) + highest(), 0);
  }

  // The same two, with queries and keys exchanged.
  TILEFORMER_HOST_DEVICE int first_query(int first_key) const {
    return larger(first_key - highest(), 0);
  }

  TILEFORMER_HOST_DEVICE int end_query(int end_key) const {
    return larger(smaller(end_key, queries_ + lowest()) - lowest(), 0);
  }

  TILEFORMER_HOST_DEVICE Span keys_of(Span queries) const {
    return {first_key(queries.begin), end_key(queries.end)};
  }

  TILEFORMER_HOST_DEVICE Span queries_of(Span keys) const {
    return {first_query(keys.begin), end_query(keys.end)};
  }

  // False only if none of these scores exists inside the band.
  TILEFORMER_HOST_DEVICE bool reaches(Span queries, Span keys) const {
    return queries.begin < queries_ && keys.begin < end_key(queries.end) &&
           keys.end > first_key(queries.begin);
  }

  // Whether all of them lie inside it, if they exist.
  TILEFORMER_HOST_DEVICE bool covers(Span queries, Span keys) const {
    return keys.end - 1 - queries.begin <= highest() && keys.begin - (queries.end - 1) >= lowest();
  }

 private:
  TILEFORMER_HOST_DEVICE static int smaller(int a, int b) { return a < b ? a : b; }
  TILEFORMER_HOST_DEVICE static int larger(int a, int b) { return a < b ? b : a; }

  // The bounds on a visible key's number minus its query's.
  TILEFORMER_HOST_DEVICE int diagonal() const { return band_.aligns_last ? keys_ - queries_ : 0; }
  TILEFORMER_HOST_DEVICE int lowest() const { return diagonal() - band_.left; }
  TILEFORMER_HOST_DEVICE int highest() const { return diagonal() + band_.right; }

  const Band& band_;
  int queries_;
  int keys_;
};

struct Masking {
  ScoreMask masks[kMaskCount];
  Band band;

  TILEFORMER_HOST_DEVICE bool has_masks() const {
    return masks[0].data != nullptr || masks[1].data != nullptr;
  }

  TILEFORMER_HOST_DEVICE bool has_biases() const {
    return masks[0].is_bias() || masks[1].is_bias();
  }
};

}  // namespace tileformer
