// What a layer computes, as `_blocks/description.py` says it. A tensor is known by its place in the
// call's list.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/activation.h"

namespace tileformer::layer {

// One or several weights of one shape on one input, whose outputs lie side by side.
struct Projection {
  std::vector<int> weights;
  std::vector<int> biases;  // one for each, or none
};

struct Attention {
  int64_t heads;
};

struct FeedForward {
  Activation activation;
};

struct Norm {
  std::optional<int> weight;
  std::optional<int> bias;
  double eps;
};

// stream + dropout(last(inner(first(x)))), with a norm on x or on that sum.
struct Block {
  Norm norm;
  Projection first;
  std::variant<Attention, FeedForward> inner;
  double inner_dropout;  // on the probabilities, or after the activation
  Projection last;       // of one weight
  double dropout;
};

struct Description {
  std::vector<Block> blocks;
  bool norm_first;
  bool batch_first;
  bool save_memory;
  std::vector<std::string> tensor_names;

  bool has_dropout() const {
    for (const Block& block : blocks) {
      if (block.inner_dropout != 0 || block.dropout != 0) return true;
    }
    return false;
  }
};

}  // namespace tileformer::layer
