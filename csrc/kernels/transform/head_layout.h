// The index arithmetic of both head transforms.
//
// One set of elements has five coordinates, and two arrangements in memory:
//
//   by token: [batch, position, part, head, feature]   what the projection GEMMs read and write
//   by head:  [part, batch, head, position, feature]   what the attention GEMMs read and write
//
// `part` tells Q, K and V apart. Work item i takes the coordinates of the i-th element by token,
// and moves it from one offset to the other. Nothing depends on the shape of a block.
#pragma once

#include "common/integer.h"

namespace tileformer {

struct HeadCoordinates {
  int64_t batch, position, part, head, feature;
};

struct HeadLayout {
  int64_t batch = 0;
  int64_t length = 0;
  int64_t parts = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  // A token's row is contiguous, but the rows may lie in any order, sequence-first for one.
  int64_t batch_stride = 0;
  int64_t position_stride = 0;

  TILEFORMER_HOST_DEVICE int64_t size() const { return batch * length * parts * heads * head_size; }

  // Index is uint32_t where size() allows, since 64-bit division is several times slower.
  template <class Index>
  TILEFORMER_HOST_DEVICE HeadCoordinates coordinates(Index item) const {
    const auto next_digit = [&item](int64_t extent) {
      const Index digit = item % static_cast<Index>(extent);
      item /= static_cast<Index>(extent);
      return static_cast<int64_t>(digit);
    };
    HeadCoordinates at{};
    at.feature = next_digit(head_size);
    at.head = next_digit(heads);
    at.part = next_digit(parts);
    at.position = next_digit(length);
    at.batch = static_cast<int64_t>(item);
    return at;
  }

  // Within a token's row, which is also the place in the bias.
  TILEFORMER_HOST_DEVICE int64_t column(const HeadCoordinates& at) const {
    return (at.part * heads + at.head) * head_size + at.feature;
  }

  TILEFORMER_HOST_DEVICE int64_t offset_by_token(const HeadCoordinates& at) const {
    return at.batch * batch_stride + at.position * position_stride + column(at);
  }

  TILEFORMER_HOST_DEVICE int64_t offset_by_head(const HeadCoordinates& at) const {
    const int64_t matrix = (at.part * batch + at.batch) * heads + at.head;
    return (matrix * length + at.position) * head_size + at.feature;
  }

  // Whether runs of `run` features stay together and aligned in both arrangements. If so, a run
  // can be treated as one wider element: in_runs_of gives that layout.
  bool divides_into_runs_of(int run) const {
    return head_size % run == 0 && batch_stride % run == 0 && position_stride % run == 0;
  }

  HeadLayout in_runs_of(int run) const {
    return {
        batch, length, parts, heads, head_size / run, batch_stride / run, position_stride / run};
  }
};

}  // namespace tileformer
