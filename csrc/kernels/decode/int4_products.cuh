// A warp's two products over INT4 tiles. An element is scale * code + offset, so within a group
//   q . k          = scale * (q . codes) + offset * sum(q)
//   sum_t p_t v_t  = sum_t (p_t scale_t) (codes_t - 8) + sum_t p_t (offset_t + 8 scale_t)
// and the tensor cores see only the codes, which are exact in float16. Queries and weights are
// brought into float16's range by powers of two, whatever the caller's dtype.
#pragma once

#include "kernels/decode/atoms.cuh"
#include "kernels/decode/decode.h"
#include "kernels/decode/tile_stream.cuh"

namespace tileformer::decode {

template <int kHeadSize, int kGroups, int kRowBlocks>
class Int4Products {
 public:
  using Tile = Int4Tile<kHeadSize, kGroups>;
  static constexpr int kLaneRows = 2 * kRowBlocks;
  using Scores = float[Tile::kSlots][kLaneRows];

  __device__ __forceinline__ Int4Products(const TileStream<Tile>& keys,
                                          const TileStream<Tile>& values) {
#pragma unroll
    for (int slot = 0; slot < Tile::kSlots; ++slot) {
      key_rows_[slot] = Tile::row_in_run(slot, keys.skew(), keys.stride());
      value_rows_[slot] = Tile::row_in_run(slot, values.skew(), values.stride());
    }
  }

  // `pairs` is query row 8 * block + quad, two elements a word.
  __device__ __forceinline__ void load_queries(int block, const uint32_t* pairs,
                                               const AttentionParams& params) {
    float2 elements[kAtoms][2];
    float largest = 0x1p-64f;
#pragma unroll
    for (int i = 0; i < 2 * kAtoms; ++i) {
      const uint32_t word = pairs[Tile::key_byte(lane_place(), i / 2, i % 2)];
      const float2 as_half = both<__half>(word), as_bfloat = both<__nv_bfloat16>(word);
      const bool is_half = params.dtype == DType::kFloat16;
      const float2 pair{is_half ? as_half.x : as_bfloat.x, is_half ? as_half.y : as_bfloat.y};
      elements[i / 2][i % 2] = pair;
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    const float unit = power_below(reduce_over_quad(largest, Max{})) * 0x1p-14f;
    const float gain = reciprocal_of_power(unit);
    float sums[kGroups] = {};
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const auto [first, second] = elements[atom];
      queries_[block][atom][0] = pack_pair<__half>(first.x * gain, second.x * gain);
      // A high nibble is read where it lies, as 16 times its code.
      queries_[block][atom][1] = pack_pair<__half>(first.y * (gain / 16), second.y * (gain / 16));
      sums[Tile::group_of(atom)] += (first.x + first.y) + (second.x + second.y);
    }
#pragma unroll
    for (float& sum : sums) sum = reduce_over_quad(sum, Sum{}) * gain * kKeyCodeUnit;
    const float factor = params.scale * kLog2E * unit / kKeyCodeUnit;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = 2 * block + side, holder = 4 * (2 * lane_place() + side);
      score_factors_[row] = __shfl_sync(kWholeWarp, factor, holder);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        query_sums_[group][row] = __shfl_sync(kWholeWarp, sums[group], holder);
      }
    }
  }

  // In powers of two.
  __device__ __forceinline__ void score(Scores& scores, const char* tile) const {
    const char* run = tile + lane_quad() * Tile::kRunPitch;
#pragma unroll
    for (int slot = 0; slot < Tile::kSlots; slot += 2) {
      const char* rows[2] = {run + key_rows_[slot], run + key_rows_[slot + 1]};
      const Headers headers[2] = {read<Headers>(rows[0]), read<Headers>(rows[1])};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float dots[2][kLaneRows] = {};
#pragma unroll
        for (int atom = group * kGroupAtoms; atom < (group + 1) * kGroupAtoms; ++atom) {
          const uint32_t upper = key_bytes(rows[0], atom), lower = key_bytes(rows[1], atom);
          const uint32_t codes[4] = {upper & kLowNibbles, lower & kLowNibbles, upper & kHighNibbles,
                                     lower & kHighNibbles};
#pragma unroll
          for (int block = 0; block < kRowBlocks; ++block) {
            multiply_atom<__half>(dots[0] + 2 * block, dots[1] + 2 * block, codes,
                                  queries_[block][atom]);
          }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto [scale, offset] = __half22float2(headers[half].of[group]);
#pragma unroll
          for (int row = 0; row < kLaneRows; ++row) {
            float& score = scores[slot + half][row];
            const float sum = query_sums_[group][row];
            score = group == 0 ? offset * sum : fmaf(offset, sum, score);
            score = fmaf(scale, dots[half][row], score);
            if (group == kGroups - 1) score = __fmul_rn(score, score_factors_[row]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void accumulate(const Scores& weights, const char* tile) {
    Headers headers[Tile::kSlots];
#pragma unroll
    for (int slot = 0; slot < Tile::kSlots; ++slot) {
      headers[slot] = read<Headers>(tile + lane_quad() * Tile::kRunPitch + value_rows_[slot]);
    }
    fit_gain(headers);
    const char* runs = tile + 2 * lane_place() * Tile::kRunPitch;
#pragma unroll
    for (int slot = 0; slot < Tile::kSlots; slot += 2) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        uint32_t scaled[kRowBlocks][2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto [scale, offset] = __half22float2(headers[slot + half].of[group]);
          const float middle = fmaf(scale, kMiddleCode, offset), factor = scale * gain_;
          const float* weight = weights[slot + half];
#pragma unroll
          for (int row = 0; row < kLaneRows; ++row) middles_[group][row] += weight[row] * middle;
#pragma unroll
          for (int block = 0; block < kRowBlocks; ++block) {
            scaled[block][half] =
                weights_operand<__half>(weight[2 * block] * factor, weight[2 * block + 1] * factor);
          }
        }
#pragma unroll
        for (int atom = group * kGroupAtoms; atom < (group + 1) * kGroupAtoms; ++atom) {
          const uint32_t left = value_bytes(runs + value_rows_[slot], atom);
          const uint32_t right = value_bytes(runs + value_rows_[slot + 1], atom);
          const uint32_t codes[4] = {centred<kLowNibbles>(left), centred<kHighNibbles>(left),
                                     centred<kLowNibbles>(right), centred<kHighNibbles>(right)};
#pragma unroll
          for (int block = 0; block < kRowBlocks; ++block) {
            multiply_atom<__half>(sums_[atom][0] + 2 * block, sums_[atom][1] + 2 * block, codes,
                                  scaled[block]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void rescale(int row, float factor) {
    rescale_sums(row, factor);
#pragma unroll
    for (auto& middles : middles_) middles[row] *= factor;
  }

  // Calls `visit(element, sum)` for the lane's share of one of its rows.
  template <class Visit>
  __device__ __forceinline__ void for_each_sum(int row, Visit visit) const {
    const float unit = reciprocal_of_power(gain_);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float middle = reduce_over_tokens(middles_[group][row], Sum{});
#pragma unroll
      for (int i = 2 * group * kGroupAtoms; i < 2 * (group + 1) * kGroupAtoms; ++i) {
        visit(Tile::sum_element(lane_quad(), i / 2, i % 2),
              fmaf(sums_[i / 2][i % 2][row], unit, middle));
      }
    }
  }

 private:
  static constexpr int kAtoms = kHeadSize / 16;
  static constexpr int kGroupAtoms = kAtoms / kGroups;
  static constexpr uint32_t kLowNibbles = 0x000f000f;
  static constexpr uint32_t kHighNibbles = 0x00f000f0;
  // A key's nibble, masked and no more, is a subnormal float16, which tensor cores take as it is.
  static constexpr float kKeyCodeUnit = 0x1p-24f;
  static constexpr float kMiddleCode = 8;
  static constexpr float kLargestFactor = 1 << (15 - kPeakSlack);

  struct alignas(kHeaderBytes* kGroups) Headers {
    __half2 of[kGroups];
  };

  template <int kBytes>
  using Piece =
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

  template <class Object>
  __device__ __forceinline__ static Object read(const char* address) {
    return *reinterpret_cast<const Object*>(address);
  }

  template <class T>
  __device__ __forceinline__ static float2 both(uint32_t word) {
    return {unpack_pair<T>(word, false), unpack_pair<T>(word, true)};
  }

  __device__ __forceinline__ static float power_below(float positive) {
    return __uint_as_float(__float_as_uint(positive) & 0x7f800000);
  }

  __device__ __forceinline__ static float reciprocal_of_power(float power) {
    return __uint_as_float(0x7f000000 - __float_as_uint(power));
  }

  // These two put an atom's two bytes at the bottom of each half of a word.
  __device__ __forceinline__ static uint32_t key_bytes(const char* row, int atom) {
    constexpr int kPieceAtoms = Tile::kKeyPiece / 2;
    const int first = Tile::key_byte(lane_place(), atom - atom % kPieceAtoms, 0);
    const uint32_t piece = read<Piece<Tile::kKeyPiece>>(row + Tile::kCodesAt + first);
    return kPieceAtoms == 2 ? piece >> (atom % 2 * 8) : __byte_perm(piece, 0, 0x1100);
  }

  __device__ __forceinline__ static uint32_t value_bytes(const char* row, int atom) {
    using Codes = Piece<Tile::kValuePiece>;
    const int byte = atom % Tile::kValuePiece;
    const char* piece = row + Tile::kCodesAt + Tile::value_byte(lane_quad(), atom - byte);
    return __byte_perm(read<Codes>(piece), read<Codes>(piece + Tile::kRunPitch),
                       0x4400 + 0x1111 * byte);
  }

  // Two codes less 8. Tensor cores truncate, so a long sum of positive terms would drift.
  template <uint32_t kNibbles>
  __device__ __forceinline__ static uint32_t centred(uint32_t bytes) {
    // The float16 in whose mantissa the nibble counts ones: 1024 or 64.
    constexpr uint32_t kBase = kNibbles == kLowNibbles ? 0x64006400 : 0x54005400;
    constexpr uint32_t kMiddle = kBase | (kNibbles & 0x88888888);
    uint32_t pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(bytes), "n"(kNibbles), "n"(kBase));
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(kMiddle));
    return pair;
  }

  // Keeps the largest scale so far, times the largest weight, just inside float16.
  __device__ __forceinline__ void fit_gain(const Headers (&headers)[Tile::kSlots]) {
    __half2 largest = __habs2(headers[0].of[0]);
#pragma unroll
    for (int i = 1; i < Tile::kSlots * kGroups; ++i) {
      largest = __hmax2(largest, __habs2(headers[i / kGroups].of[i % kGroups]));
    }
    const float scale = __low2float(largest);
    if (!__any_sync(kWholeWarp, scale * gain_ > kLargestFactor)) return;
    const float power = power_below(reduce_over_tokens(scale, Max{}));
    const float gain = kLargestFactor / 2 * reciprocal_of_power(power);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) rescale_sums(row, gain * reciprocal_of_power(gain_));
    gain_ = gain;
  }

  __device__ __forceinline__ void rescale_sums(int row, float factor) {
#pragma unroll
    for (auto& atom : sums_) atom[0][row] *= factor, atom[1][row] *= factor;
  }

  int key_rows_[Tile::kSlots];
  int value_rows_[Tile::kSlots];
  uint32_t queries_[kRowBlocks][kAtoms][2];
  float query_sums_[kGroups][kLaneRows];
  float score_factors_[kLaneRows];
  float gain_ = kLargestFactor * 0x1p24f;  // fits the smallest scale
  float sums_[kAtoms][2][kLaneRows] = {};  // times gain_
  float middles_[kGroups][kLaneRows] = {};
};

}  // namespace tileformer::decode
