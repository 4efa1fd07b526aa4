// Attention on [batch, heads, length, size] tensors. Packed tokens are a batch of one.
#pragma once

#include "ops/masks.h"

namespace tileformer {

// From Python's form, in which -1 is no bound.
inline int band_reach(int64_t reach) {
  return reach < 0 || reach > Band::kUnbounded ? Band::kUnbounded : static_cast<int>(reach);
}

struct AttentionOptions {
  layer::AttentionKind kind = layer::AttentionKind::kMaterialised;
  double scale = 1;
  double dropout = 0;
  bool true_keeps = false;  // what True means in a bool mask
  int64_t left = -1;        // these three are a Band, with -1 for no bound
  int64_t right = -1;
  bool aligns_last = false;
  double softcap = 0;
  int64_t longest_query = 0;  // of packed tokens
  int64_t longest_key = 0;

  bool is_tiled() const { return kind != layer::AttentionKind::kMaterialised; }
};

// The tensors of a call. Those before kQueryStarts have gradients.
enum AttentionInput : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPaddingMask,
  kGeneralMask,
  kSinks,
  kQueryStarts,
  kKeyStarts,
  kAttentionSeed,
  kAttentionInputs
};
using AttentionInputs = std::array<MaybeTensor, kAttentionInputs>;
template <class T>
using ForEachGradient = std::array<T, kQueryStarts>;

// The output; the statistics or the probabilities; and those after dropout.
using AttentionResults = std::array<MaybeTensor, 3>;

AttentionResults attention_forward(const AttentionInputs& inputs, const AttentionOptions& options,
                                   bool save);

// The query's, key's and value's gradients come whether they are wanted or not.
ForEachGradient<MaybeTensor> attention_backward(const Tensor& grad_out,
                                                const MaybeTensor& grad_weights,
                                                const AttentionInputs& inputs,
                                                const AttentionResults& results,
                                                const AttentionOptions& options,
                                                const ForEachGradient<bool>& wanted);

// After tiled attention: [batch, heads, queries, keys], or the mean over the heads.
Tensor attention_weights(const AttentionInputs& inputs, const Tensor& statistics,
                         const AttentionOptions& options, bool averages, ScalarType dtype);

}  // namespace tileformer
