// How a projection of a few tokens is shared out, and what lies where in shared memory. All of this
// runs on the host too, where the tests prove it.
//
// A block takes a tile of outputs for a tile of tokens. Its outputs come in groups of 16, and their
// inputs in steps of 256 bytes. The warps of a group take turns at its steps.
// Each warp streams its weights through stages of its own.
#pragma once

#include "kernels/decode/cache_rows.h"

namespace tileformer::decode {

constexpr int kGroupOutputs = 16;
constexpr int kAtomTokens = 8;
constexpr int kMostTileTokens = 32;
constexpr int kMostProjectionWarps = 16;
constexpr int kStepBytes = 256;
constexpr int kStageBytes = kGroupOutputs * kStepBytes;
constexpr int kMostStages = 3;
constexpr int kStaticSharedBytes = 256;
constexpr int kFloatBytes = sizeof(float);

// A stage: one step of one group's weights, in the orientation that they are stored in. Its chunks
// of 16 bytes are swizzled, so that no read has a bank conflict.
template <int kElementBytes, bool kTransposed>
struct Stage {
  static constexpr int kChunk = kVectorBytes / kElementBytes;
  static constexpr int kInputs = kStepBytes / kElementBytes;
  static constexpr int kRowChunks = (kTransposed ? kGroupOutputs : kInputs) / kChunk;
  static constexpr int kCopies = kStageBytes / kVectorBytes / kWarpSize;
  static constexpr int kAtomInputs = 2 * kChunk;

  struct Element {
    int output;
    int input;
  };

  TILEFORMER_HOST_DEVICE static int offset(Element at) {
    const unsigned row = kTransposed ? at.input : at.output,
                   column = kTransposed ? at.output : at.input;
    const unsigned swizzle = !kTransposed ? row % 8 : kElementBytes == 2 ? row / 4 % 2 : row & 2;
    return static_cast<int>((row * kRowChunks + (column / kChunk ^ swizzle)) * kVectorBytes +
                            column % kChunk * kElementBytes);
  }

  // The first of a chunk that a lane copies.
  TILEFORMER_HOST_DEVICE static Element copied(unsigned lane, int copy) {
    const int row = static_cast<int>(copy * (kWarpSize / kRowChunks) + lane / kRowChunks);
    const int column = static_cast<int>(lane % kRowChunks * kChunk);
    return kTransposed ? Element{column, row} : Element{row, column};
  }

  // The first of the row that a lane names to ldmatrix, for operand A of one atom. Transposed
  // float32 is read by words instead.
  TILEFORMER_HOST_DEVICE static Element matrix_row(unsigned lane, int atom) {
    const int output = static_cast<int>(lane / 8 % 2 * 8), row = static_cast<int>(lane % 8);
    const int input = atom * kAtomInputs + static_cast<int>(lane / 16) * kChunk;
    return kTransposed ? Element{output, input + row} : Element{output + row, input};
  }

  TILEFORMER_HOST_DEVICE static Element word(unsigned lane, int atom, int index) {
    return {static_cast<int>(lane / 4) + index % 2 * 8,
            atom * kAtomInputs + static_cast<int>(lane % 4) + index / 2 * kChunk};
  }
};

struct ProjectionTile {
  int outputs;  // a gate's tile has as many of its partner's too
  int tokens;
  int groups;
  int group_warps;
  int stages;       // of each warp
  int panel_steps;  // of the tokens, that are staged at once: all, or a multiple of group_warps
  int vectors;      // of a norm, which are staged as further tokens
  // So many tiles make a head, and a cluster of their blocks finishes it: each takes some of the
  // tokens. 0 where heads are not finished.
  int head_tiles;

  TILEFORMER_HOST_DEVICE int warps() const { return groups * group_warps; }
  TILEFORMER_HOST_DEVICE int cluster() const { return head_tiles > 0 ? head_tiles : 1; }

  // A head is finished as a row of this many elements, eight to a thread.
  TILEFORMER_HOST_DEVICE int padded_head() const {
    return stored_size(int64_t{head_tiles} * outputs);
  }
  int head_threads() const {
    return head_tiles > 0 ? ceil_div(tokens, head_tiles) * padded_head() / 8 : 0;
  }

  // Neither leaves a bank conflict. The first is in bytes, and the second in floats.
  TILEFORMER_HOST_DEVICE int token_pitch() const { return panel_steps * kStepBytes + kVectorBytes; }
  TILEFORMER_HOST_DEVICE int sum_pitch() const { return groups * kGroupOutputs + 4; }

  // The stages come first, and the sums take their place at the end.
  TILEFORMER_HOST_DEVICE int tokens_at() const { return warps() * stages * kStageBytes; }
  TILEFORMER_HOST_DEVICE int heads_at() const {
    return tokens_at() + (tokens + vectors) * token_pitch();
  }
  int shared_bytes() const { return heads_at() + head_threads() * 8 * kFloatBytes; }
};

}  // namespace tileformer::decode
