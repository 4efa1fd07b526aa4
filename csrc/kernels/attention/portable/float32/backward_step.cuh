// The arithmetic of one step of the backward, on the queries that are in shared memory.
#pragma once

#include "kernels/attention/masking.cuh"
#include "kernels/attention/portable/float32/launch.cuh"
#include "kernels/attention/portable/float32/products.cuh"
#include "kernels/attention/portable/float32/query_rows.cuh"
#include "kernels/attention/portable/float32/softmax.cuh"

namespace tileformer::portable::float32 {

struct Step {
  Span queries;  // those that exist
  TileNeeds needs;
  bool has_huge;
  bool has_noise;
};

// A warp's keys, and their gradients. It works on the transposed scores, so that they are operand A
// of both.
template <class Traits>
class KeyWarp {
  using Tile = typename Traits::Tile;
  using Scores = Accumulator<Traits::kWarpRows, Traits::kSlab>;
  using Resident = ResidentRows<Tile, Traits::kWarpRows, Traits::kInRegisters>;

 public:
  typename Traits::Result grad_key;
  typename Traits::Result grad_value;

  __device__ __forceinline__ KeyWarp(const AttentionParams& p, int warp, int block_key)
      : p_(p),
        own_(warp_storage<Traits>(warp)),
        warp_row_(warp * Traits::kWarpRows),
        first_key_(block_key + warp_row_),
        rK_(own_.keys),
        rV_(own_.values) {}

  __device__ __forceinline__ int first_key() const { return first_key_; }

  __device__ __forceinline__ void fetch(const Rows& keys, const Rows& values, bool aligned) const {
    copy().start(own_.keys, keys, aligned);
    copy().start(own_.values, values, aligned);
  }

  // Once the copies have landed. Returns the largest magnitude in this lane's part.
  __device__ __forceinline__ float load() {
    rK_.load(), rV_.load();
    return copy().largest(own_.keys, own_.values);
  }

  // Adds to both gradients, and leaves the scores' gradient in shared memory.
  __device__ __forceinline__ void differentiate(const HeadMasking<float>& masking,
                                                const Step& step) {
    const auto& shared = block_storage<Traits>();
#pragma unroll 1
    for (int row = 0; step.queries.begin + row < step.queries.end; row += Traits::kSlab) {
      const int query = step.queries.begin + row;
      if (first_key_ >= masking.end_key(query + Traits::kSlab)) continue;
      const float* sQ = shared.queries + row * Tile::kColumns;
      const float* sGradOut = shared.grad_out + row * Tile::kColumns;
      Scores scores, grads;
      rK_.template multiply_by_transpose<true>(scores, sQ, step.has_huge);
      masking.apply<true, true>(scores, first_key_, query, step.needs);
      rV_.template multiply_by_transpose<true>(grads, sGradOut, step.has_huge);
      if (step.has_noise || p_.softcap != 0.f) {
        differentiate_softmax<true, true>(scores, grads, row);
      } else if (p_.dropout.active()) {
        differentiate_softmax<true, false>(scores, grads, row);
      } else {
        differentiate_softmax<false, false>(scores, grads, row);
      }
      publish(grads, row);
      if (__builtin_expect(step.has_huge, false)) {
        add_plain_product<Tile>(grad_value, scores, sGradOut, 0, p_.dropout.scale);
        add_plain_product<Tile>(grad_key, grads, sQ, 0, p_.scale);
      } else {
        add_split_product<Tile>(grad_value, scores, sGradOut, 0, p_.dropout.scale);
        add_split_product<Tile>(grad_key, grads, sQ, 0, p_.scale);
      }
    }
  }

 private:
  __device__ __forceinline__ static WarpCopy<Tile> copy() { return {0, 1, Traits::kWarpRows}; }

  // Takes scores to dropped probabilities (without dropout's scale), and the gradient of those to
  // the gradient of the scores. kIsUnusual allows for noise, and for a cap.
  template <bool kMayDrop, bool kIsUnusual>
  __device__ __forceinline__ void differentiate_softmax(Scores& scores, Scores& grads,
                                                        int first_row) const {
    const auto& shared = block_storage<Traits>();
    const unsigned lane = lane_index();
    const float unit = p_.score_unit;
    const CapSlope slope(p_);
    const uint32_t* words =
        shared.keep_bits.words[static_cast<unsigned>(warp_row_) / kKeepWordBits];
    const uint32_t first_bit = 1U << (warp_row_ % kKeepWordBits + fragment_row(lane, 0));
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      const int row = first_row + fragment_column(lane, j);
      const RowTerms terms = shared.terms[row];
      const uint32_t word = kMayDrop && (!kIsUnusual || p_.dropout.active()) ? words[row] : ~0U;
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) {
        const bool kept = !kMayDrop || (word & first_bit << fragment_row(0, i)) != 0;
        const float prob = exponential(scores.at[i][j], terms.statistics.largest, unit) *
                           terms.statistics.inverse_total;
        const float excess =
            fmaf(grads.at[i][j], kept ? p_.dropout.scale : 0.f, -terms.expected_grad);
        const float factor = kIsUnusual ? prob * slope(scores.at[i][j]) : prob;
        scores.at[i][j] = kept ? prob : 0.f;
        grads.at[i][j] = factor * (kIsUnusual && fabsf(excess) < terms.noise ? 0.f : excess);
      }
    }
  }

  __device__ __forceinline__ void publish(const Scores& grads, int first_row) const {
    const unsigned lane = lane_index();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; j += 2) {
        const int column = fragment_column(0, j);
        const int offset = Traits::ScoreTile::offset(
            {8 * i, column % kAtomRows}, {fragment_row(lane, 0), fragment_column(lane, 0)});
        Run<2>{grads.at[i][j], grads.at[i][j + 1]}.write(
            own_.grad_scores[first_row / kAtomRows + column / kAtomRows] + offset);
      }
    }
  }

  const AttentionParams& p_;
  typename Traits::WarpStorage& own_;
  int warp_row_;
  int first_key_;
  Resident rK_;
  Resident rV_;
};

// scale * grad_scores @ key, for the step's 16 queries number `group`, and the block's first
// `keys`.
template <class Traits>
__device__ __forceinline__ typename Traits::GradQuery grad_query_piece(int group, int first_column,
                                                                       int keys, float scale,
                                                                       bool has_huge) {
  using Tile = typename Traits::Tile;
  using Factors = Accumulator<kAtomRows, Traits::kWarpRows>;
  const auto grad_scores_of = [&](int warp) {
    Factors factors;
#pragma unroll
    for (int j = 0; j < Factors::kLaneColumns; ++j) {
      const auto pair =
          Run<2>::read(warp_storage<Traits>(warp).grad_scores[group] +
                       Traits::ScoreTile::offset(
                           {j / 2 * 8, 0}, SummedRows<kAtomRows>::first(lane_index(), j % 2)));
      factors.at[0][j] = pair.at[0], factors.at[1][j] = pair.at[1];
    }
    return factors;
  };
  typename Traits::GradQuery piece;
  const int warps = ceil_div(keys, Traits::kWarpRows);
  if (__builtin_expect(has_huge, false)) {
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) {
      add_plain_product<Tile>(piece, grad_scores_of(warp), warp_storage<Traits>(warp).keys,
                              first_column, scale);
    }
    return piece;
  }
#pragma unroll 2
  for (int warp = 0; warp < warps; ++warp) {
    add_split_product<Tile>(piece, grad_scores_of(warp), warp_storage<Traits>(warp).keys,
                            first_column, scale);
  }
  return piece;
}

}  // namespace tileformer::portable::float32
