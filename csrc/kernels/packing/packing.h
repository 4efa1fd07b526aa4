// Moving a batch's real tokens next to each other, and back. A token is padding where its mask is
// -inf; a finite value is a bias. Real tokens keep their order within a sequence.
#pragma once

#include <cuda_runtime_api.h>

#include "common/score_mask.h"

namespace tileformer {

struct SequenceCensus {
  int32_t length;  // in real tokens
  int16_t biased;  // a real token's mask is not 0
  int16_t moved;   // padding comes before a real token
};

struct RankParams {
  ScoreMask padding;
  int64_t batch = 0;
  int length = 0;
  int32_t* ranks = nullptr;  // [batch, length]: the real tokens before this one; -1 for padding
  SequenceCensus* census = nullptr;  // [batch]
};

void launch_rank_tokens(const RankParams& params, cudaStream_t stream);

struct MoveParams {
  int64_t batch = 0;
  int64_t length = 0;
  bool batch_first = true;  // of the padded tokens
  int64_t token_bytes = 0;  // even
  // Without ranks, each sequence's real tokens come first, and end at the next of `first_rows`.
  const int32_t* ranks = nullptr;
  const int32_t* first_rows = nullptr;  // [batch]: where each sequence starts among the packed
  void* padded = nullptr;               // both are contiguous and 16-byte aligned
  void* packed = nullptr;
  // Optional, [batch]. Packing marks the sequences whose mask has changed since they were ranked,
  // and unpacking fills them with NaN.
  int32_t* stale = nullptr;
  ScoreMask padding;    // optional: the mask as it is now
  bool biased = false;  // as it was then
};

void launch_pack(const MoveParams& params, cudaStream_t stream);

// Writes zeros at the padding.
void launch_unpack(const MoveParams& params, cudaStream_t stream);

}  // namespace tileformer
