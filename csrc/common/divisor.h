// Division by a number that is known at launch, in three instructions where the GPU takes thirty.
#pragma once

#include <bit>

#include "common/integer.h"

namespace tileformer {

// Granlund and Montgomery's method, for a positive divisor and dividends from 0 to 2^31 - 1.
class Divisor {
 public:
  explicit Divisor(int value = 1)
      : value_(value),
        shift_(std::bit_width(static_cast<unsigned>(value - 1))),
        factor_((((uint64_t{1} << shift_) - value) << 32) / value + 1) {}

  TILEFORMER_HOST_DEVICE int value() const { return value_; }

  TILEFORMER_HOST_DEVICE int quotient(unsigned dividend) const {
    const auto high = static_cast<unsigned>(uint64_t{dividend} * factor_ >> 32);
    return static_cast<int>((high + dividend) >> shift_);
  }

  TILEFORMER_HOST_DEVICE int remainder(int dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  int value_;
  unsigned shift_;
  unsigned factor_;
};

}  // namespace tileformer
