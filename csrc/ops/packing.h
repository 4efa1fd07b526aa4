// Packing a batch's real tokens into one matrix. `padding` is a mask of [batch, 1, 1, length].
#pragma once

#include "ops/tensors.h"

namespace tileformer {

// The tensors are int32, on the mask's device. Sequences are packed in `order`.
struct PackingPlan {
  Tensor ranks;       // [batch, length]: see RankParams
  Tensor first_rows;  // [batch]: where each sequence starts
  Tensor stale;       // [batch]: see MoveParams
  Tensor order;       // [batch]: the sequence that is packed in each place
  Tensor starts;      // [batch + 1]: where each place starts
  int64_t tokens = 0;
  int64_t shortest = 0;
  int64_t longest = 0;
  bool biased = false;  // in any sequence: see SequenceCensus
  bool moved = false;
  bool true_keeps = false;  // what True means in a bool mask
};

// Waits for the device, once. Unless it `sorts`, the sequences keep their order.
PackingPlan plan_packing(const Tensor& padding, bool true_keeps, bool sorts);

// From [batch, length, width], or [length, batch, width], to [1, tokens, width]. Given the mask, it
// notes the sequences that no longer fit the plan.
Tensor pack_tokens(const Tensor& padded, const PackingPlan& plan, bool batch_first,
                   const MaybeTensor& padding);

// The reverse, with zeros at the padding, and NaN for such sequences.
Tensor unpack_tokens(const Tensor& packed, const PackingPlan& plan, bool batch_first);

}  // namespace tileformer
