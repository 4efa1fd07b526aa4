// What a layer computes, as `_blocks/description.py` says it. A tensor is known by its place in the
// call's list.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/activation.h"
#include "common/norm_kind.h"
#include "common/score_mask.h"

namespace tileformer::layer {

constexpr int kMostBlocks = 3;
constexpr int kMostTensors = 112;

// The numbers of the sites of dropout.
constexpr int inner_site(int block) { return 2 * block; }
constexpr int join_site(int block) { return 2 * block + 1; }
constexpr int path_site(int block) { return 2 * kMostBlocks + block; }
constexpr int kFirstAdapterSite = 3 * kMostBlocks;

// Adds scale * dropout(x) @ down^T @ up^T to the output of one of a projection's weights.
struct Adapter {
  int part;
  int down;
  int up;
  int64_t rank;
  double scale;
  double dropout;
  int site;
};

// One or several weights on one input, whose outputs lie side by side.
struct Projection {
  std::vector<int> weights;
  std::vector<std::optional<int>> biases;  // one for each, or empty if none has one
  bool transposed = false;                 // its one weight is [inputs, outputs]
  bool frozen = false;                     // a hint that no weight will want a gradient
  std::vector<Adapter> adapters;
  bool fp8 = false;  // its weights' products, but not its adapters'

  std::vector<int> present_biases() const {
    std::vector<int> present;
    for (const std::optional<int>& bias : biases) {
      if (bias) present.push_back(*bias);
    }
    return present;
  }

  bool reads_only_fp8() const { return fp8 && adapters.empty(); }

  // Whether its backward is expected to read its input.
  bool learns() const { return !frozen || !adapters.empty(); }
};

struct Norm {
  std::optional<int> weight;
  std::optional<int> bias;
  double eps;
  NormKind kind;
  double weight_offset;
};

struct Attention {
  int64_t heads;
  std::optional<double> scale;
  bool cross;
  int64_t key_heads;
  std::optional<int64_t> head_size;  // if the heads do not add up to the layer's width
  bool rotates;
  double softcap;
  Band window;
  std::vector<Norm> head_norms;  // none, or the queries' and the keys'
};

struct FeedForward {
  Activation activation;
  bool gated;
};

// stream + drop_path(scale * dropout(last(inner(first(x))))), with a norm on x or on that sum.
struct Block {
  Norm norm;
  Projection first;
  std::variant<Attention, FeedForward> inner;
  double inner_dropout;  // on the probabilities, or after the activation
  Projection last;       // of one weight
  double dropout;
  std::optional<int> scale;
  double drop_path;
  std::optional<Norm> output_norm;  // on what `last` gives

  const Attention* attention() const { return std::get_if<Attention>(&inner); }
  bool is_cross() const { return attention() != nullptr && attention()->cross; }
  bool is_gated() const { return attention() == nullptr && std::get<FeedForward>(inner).gated; }
  bool is_scaled() const { return scale || drop_path != 0; }
  bool is_adapted() const { return !first.adapters.empty() || !last.adapters.empty(); }

  // Then the GEMMs' epilogues write its hidden activations and their gradient in FP8 alone.
  bool activates_in_fp8() const {
    return attention() == nullptr && !is_gated() && first.fp8 && !is_adapted();
  }
};

struct Description {
  std::vector<Block> blocks;
  bool norm_first;
  bool batch_first;
  bool save_memory;
  std::vector<std::string> tensor_names;
  int64_t seeds;  // none without dropout
};

}  // namespace tileformer::layer
