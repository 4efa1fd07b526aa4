// Dropout on packed probabilities, for a warp whose rows are queries.
#pragma once

#include "common/dropout.h"
#include "common/hopper/group_mma.cuh"

namespace tileformer::hopper {

// A quad's two rows of a key tile are up to eight dropout words. Each lane draws the two of one
// word column, while the tensor cores work on the scores.
template <int kKeyTile>
class QuadDropout {
  static_assert(kKeyTile <= kQuadSize * kKeepWordBits);

 public:
  __device__ __forceinline__ void draw(const Dropout& dropout, uint64_t key, int64_t warp_row,
                                       unsigned first_key) {
    const unsigned lane = lane_index();
    const uint32_t word = first_key / kKeepWordBits + lane % kQuadSize;
    dropout.keep_words(key, words_, [&](int i) {
      return WordPlace{warp_row + fragment_row(lane, i), word};
    });
    if constexpr (kKeyTile % kKeepWordBits != 0) {  // the tile may start in the middle of a word
#pragma unroll
      for (uint32_t& own : words_)
        own = __funnelshift_r(own, __shfl_down_sync(kWholeWarp, own, 1), first_key);
    }
  }

  // A lane's pair in byte n of a word is shifted to the top of that byte, in two copies of the
  // word. prmt then spreads those two bits over the halves of a mask.
  template <class T, int kColumns>
  __device__ __forceinline__ void apply(RegisterOperand<T, kColumns>& probs) const {
    constexpr int kPairsAWord = kKeepWordBits / kChunk;
    const int own_bit = fragment_column(lane_index(), 0);
#pragma unroll
    for (int column = 0; column < ceil_div(kColumns, kKeepWordBits); ++column) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t odd = __shfl_sync(kWholeWarp, words_[i], column, kQuadSize) << (6 - own_bit);
#pragma unroll
        for (int n = 0; n < min(kPairsAWord, kColumns / kChunk - column * kPairsAWord); ++n) {
          uint32_t mask;
          asm("prmt.b32 %0, %1, %2, %3;"
              : "=r"(mask)
              : "r"(odd << 1), "r"(odd), "r"(0xcc88 + 0x1111 * n));
          probs.word(i, column * kPairsAWord + n) &= mask;
        }
      }
    }
  }

 private:
  uint32_t words_[2];
};

}  // namespace tileformer::hopper
