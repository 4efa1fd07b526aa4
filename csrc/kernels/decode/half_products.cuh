// A warp's two products over 16-bit tiles, with the interface of Int4Products.
#pragma once

#include "kernels/decode/atoms.cuh"
#include "kernels/decode/decode.h"
#include "kernels/decode/tile_stream.cuh"

namespace tileformer::decode {

template <class T, int kHeadSize, int kRowBlocks>
class HalfProducts {
 public:
  using Tile = HalfTile<kHeadSize>;
  static constexpr int kLaneRows = 2 * kRowBlocks;
  using Scores = float[Tile::kSlots][kLaneRows];

  __device__ __forceinline__ HalfProducts(const TileStream<Tile>&, const TileStream<Tile>&) {}

  __device__ __forceinline__ void load_queries(int block, const uint32_t* pairs,
                                               const AttentionParams& params) {
#pragma unroll
    for (int i = 0; i < 2 * kAtoms; ++i)
      queries_[block][i / 2][i % 2] = pairs[4 * i + lane_place()];
    score_factor_ = params.scale * kLog2E;
  }

  __device__ __forceinline__ void score(Scores& scores, const char* tile) const {
    Scores dots = {};
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      uint32_t keys[4];
      load_matrices<cute::SM75_U32x4_LDSM_N>(tile + Tile::key_matrices(lane_index(), atom), keys[0],
                                             keys[1], keys[2], keys[3]);
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        multiply_atom<T>(dots[0] + 2 * block, dots[1] + 2 * block, keys, queries_[block][atom]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      scores[i % 2][i / 2] = __fmul_rn(dots[i % 2][i / 2], score_factor_);
    }
  }

  __device__ __forceinline__ void accumulate(const Scores& weights, const char* tile) {
    uint32_t rounded[kRowBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const float* pair = weights[i % 2] + i / 2 * 2;
      rounded[i / 2][i % 2] = weights_operand<T>(pair[0] * kGain, pair[1] * kGain);
    }
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      uint32_t values[4];
      load_matrices<cute::SM75_U16x8_LDSM_T>(tile + Tile::value_matrices(lane_index(), atom),
                                             values[0], values[1], values[2], values[3]);
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        multiply_atom<T>(sums_[atom][0] + 2 * block, sums_[atom][1] + 2 * block, values,
                         rounded[block]);
      }
    }
  }

  __device__ __forceinline__ void rescale(int row, float factor) {
#pragma unroll
    for (auto& atom : sums_) atom[0][row] *= factor, atom[1][row] *= factor;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_sum(int row, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * kAtoms; ++i) {
      visit(Tile::sum_element(lane_quad(), i / 2, i % 2), sums_[i / 2][i % 2][row] * (1 / kGain));
    }
  }

 private:
  static constexpr int kAtoms = kHeadSize / 16;
  // Keeps the small weights of a long context out of float16's subnormals.
  static constexpr float kGain = std::is_same_v<T, __half> ? 1 << (15 - kPeakSlack) : 1;

  uint32_t queries_[kRowBlocks][kAtoms][2];
  float score_factor_;
  float sums_[kAtoms][2][kLaneRows] = {};  // times kGain
};

}  // namespace tileformer::decode
