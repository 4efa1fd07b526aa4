// A tile of cache rows in shared memory, and which lane holds which of its elements. All of this
// runs on the host too, where the tests prove it.
//
// Both products put the cache in operand A of the 16 x 8 x 16 atom and eight query rows along N:
//   scores[token, row] = keys[token, :] @ queries[row, :]^T
//   sums[element, row] = values[:, element]^T @ weights[:, row]
// A lane is (quad, place) = (lane / 4, lane % 4). It holds scores of one token in each `slot`, for
// query rows 2 * place and 2 * place + 1. Two slots make an atom.
#pragma once

#include "kernels/decode/cache_rows.h"

namespace tileformer::decode {

// 16 bytes of a tile's copy. `source` counts from the 16-byte boundary at or before the first row.
struct ChunkCopy {
  int source;
  int target;
  bool wanted;
};

// An INT4 row is only aligned to its headers, so it is copied with the 16-byte chunks that cover
// it, and keeps its `skew` from their boundary. Four rows make a run, and a quad's slots are one
// run. The skew repeats every four rows, so it depends on the slot alone. Runs lie an odd number of
// chunks apart, which spreads eight of them over all banks.
template <int kHeadSize, int kGroupCount>
struct Int4Tile {
  static constexpr int kSize = kHeadSize;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kSlots = 4;
  static constexpr int kTokens = 8 * kSlots;
  static constexpr int kRowBytes = RowFormat{kSize, kGroups}.bytes();
  static constexpr int kCodesAt = kHeaderBytes * kGroups;
  static constexpr int kGroupBytes = kSize / 2 / kGroups;
  static constexpr int kRowChunks = kSize / 2 / kVectorBytes + 1;
  static constexpr int kRunChunks = kSlots * kRowChunks;
  static constexpr int kRunPitch = (kRunChunks + 1) * kVectorBytes;
  static constexpr int kBytes = 8 * kRunPitch;
  static constexpr int kCopySteps = kRowChunks;

  // A lane reads codes in pieces, as wide as they can be while an atom stays within one group.
  static constexpr int kKeyPiece = kGroupBytes >= 16 ? 4 : 2;
  static constexpr int kValuePiece = kGroupBytes >= 32 ? 4 : kGroupBytes / 8;

  TILEFORMER_HOST_DEVICE static int token(int quad, int slot) { return kSlots * quad + slot; }

  // Where a slot's row starts in its run. Rows that touch are copied as one, with no chunk twice.
  TILEFORMER_HOST_DEVICE static int row_in_run(int slot, int skew, int stride) {
    const int apart =
        slot * kRowChunks * kVectorBytes + ((skew + slot * stride) & (kVectorBytes - 1));
    return stride == kRowBytes ? skew + slot * kRowBytes : apart;
  }

  TILEFORMER_HOST_DEVICE static ChunkCopy chunk(int lane, int step, int skew, int stride) {
    const unsigned index = step * kWarpSize + lane;
    const int run = static_cast<int>(index / kRunChunks);
    const int in_run = static_cast<int>(index % kRunChunks);
    const bool touching = stride == kRowBytes;
    const int slot = touching ? 0 : static_cast<int>(index % kRunChunks / kRowChunks);
    const int start = skew + token(run, slot) * stride;
    const int source = (start & -kVectorBytes) + (in_run - slot * kRowChunks) * kVectorBytes;
    return {source, run * kRunPitch + in_run * kVectorBytes,
            source < start + (touching ? kSlots : 1) * kRowBytes};
  }

  // The two bytes of a key's codes that a lane gives to an atom. Their low nibbles are its columns
  // 2 * place and 2 * place + 1, and their high nibbles the columns 8 further on.
  TILEFORMER_HOST_DEVICE static constexpr int key_byte(int place, int atom, int second) {
    constexpr int kAtoms = kKeyPiece / 2;  // that one piece serves
    return (atom / kAtoms * 4 + place) * kKeyPiece + atom % kAtoms + second * kAtoms;
  }

  // The byte of a value's codes that a lane gives to an atom, from the runs 2 * place and
  // 2 * place + 1. Its low nibble is row `quad`, and its high nibble row `quad + 8`.
  TILEFORMER_HOST_DEVICE static constexpr int value_byte(int quad, int atom) {
    return (atom / kValuePiece * 8 + quad) * kValuePiece + atom % kValuePiece;
  }

  TILEFORMER_HOST_DEVICE static constexpr int group_of(int atom) { return 8 * atom / kGroupBytes; }

  // The element of the head in row `quad + 8 * half` of an atom of sums.
  TILEFORMER_HOST_DEVICE static int sum_element(int quad, int atom, int half) {
    return 2 * value_byte(quad, atom) + half;
  }
};

// 16-bit rows are aligned, and read by ldmatrix. They too lie an odd number of chunks apart.
template <int kHeadSize>
struct HalfTile {
  static constexpr int kSize = kHeadSize;
  static constexpr int kSlots = 2;
  static constexpr int kTokens = 8 * kSlots;
  static constexpr int kRowBytes = RowFormat{kSize, 0}.bytes();
  static constexpr int kRowChunks = kRowBytes / kVectorBytes;
  static constexpr int kRowPitch = kRowBytes + kVectorBytes;
  static constexpr int kBytes = kTokens * kRowPitch;
  static constexpr int kCopySteps = kTokens * kRowChunks / kWarpSize;

  TILEFORMER_HOST_DEVICE static int token(int quad, int slot) { return quad + 8 * slot; }

  TILEFORMER_HOST_DEVICE static ChunkCopy chunk(int lane, int step, int /*skew*/, int stride) {
    const int row = step * (kWarpSize / kRowChunks) + lane / kRowChunks;
    const int in_row = lane % kRowChunks * kVectorBytes;
    return {row * stride + in_row, row * kRowPitch + in_row, true};
  }

  // The row of a matrix that a lane names to ldmatrix. Values are transposed as they are read.
  TILEFORMER_HOST_DEVICE static int key_matrices(int lane, int atom) {
    return lane % 16 * kRowPitch + (2 * atom + lane / 16) * kVectorBytes;
  }

  TILEFORMER_HOST_DEVICE static int value_matrices(int lane, int atom) {
    return (lane % 8 + lane / 16 * 8) * kRowPitch + (2 * atom + lane / 8 % 2) * kVectorBytes;
  }

  TILEFORMER_HOST_DEVICE static int sum_element(int quad, int atom, int half) {
    return 16 * atom + quad + 8 * half;
  }
};

// Where the rows of a tile end, counted like ChunkCopy::source, when `tokens` of them are real.
template <class Tile>
TILEFORMER_HOST_DEVICE int end_of_rows(int tokens, int skew, int stride) {
  return skew + (tokens - 1) * stride + Tile::kRowBytes;
}

// How much of a chunk is read in a sequence's last tile. The rest becomes zeros.
TILEFORMER_HOST_DEVICE int bytes_before(int end, int source) {
  const int left = end - source;
  return left < 0 ? 0 : left < kVectorBytes ? left : kVectorBytes;
}

}  // namespace tileformer::decode
