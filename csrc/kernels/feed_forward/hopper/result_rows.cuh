// From a warp's accumulators to its 16 rows of a pass's results.
#pragma once

#include "kernels/feed_forward/hopper/plain_rows.cuh"

namespace tileformer::feed_forward {

template <class K>
class ResultRows {
  using T = typename K::T;
  using Total = typename Group<K>::Total;

 public:
  __device__ __forceinline__ ResultRows(const PassParams& p, const BlockWork& work, int first_row)
      : p_(p), work_(work), first_row_(first_row) {}

  // A float32 row in which these find inf or NaN is not stored, but left to `finish`.
  __device__ __forceinline__ void inspect(int i, float value) {
    if constexpr (kSplit<T>) probes_[i] = fmaf(value, 0.f, probes_[i]);
  }

  __device__ __forceinline__ void inspect(Total& total) {
    total.for_each([&](int i, int, float value) { inspect(i, value); });
  }

  // Between inspecting and storing.
  __device__ __forceinline__ void decide() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = first_row_ + fragment_row(lane_index(), i) < row_count();
      const bool spoilt = kSplit<T> && reduce_over_quad(probes_[i], Sum{}) != 0.f;
      stored_[i] = exists && !spoilt;
      const bool reports = exists && spoilt && lane_index() % kQuadSize == 0;
      if constexpr (kSplit<T>) spoilt_rows_ |= __ballot_sync(kWholeWarp, reports) << i;
    }
  }

  __device__ __forceinline__ void store(Total& total, const Target& target) const {
    if (target.data == nullptr) return;
    if (kSplit<T> || K::kHoldsWeights || target.dtype == DType::kFloat32) {
      store_as<float>(total, target);
    } else {
      store_as<T>(total, target);
    }
  }

  // One value a row, which every lane of the quad has.
  __device__ __forceinline__ void store(int i, float value, float* target) const {
    if (target != nullptr && stored_[i] && lane_index() % kQuadSize == 0) target[place(i)] = value;
  }

  __device__ __forceinline__ void finish() const {
    if constexpr (kSplit<T>) {
      __syncwarp();
#pragma unroll 1
      for (uint32_t left = spoilt_rows_; left != 0; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        compute_plainly<K>(p_, work_, first_row_ + fragment_row(bit, bit % kQuadSize));
      }
    }
  }

 private:
  __device__ __forceinline__ int row_count() const {
    return K::kHoldsWeights ? p_.operands.shape.hidden : p_.operands.shape.tokens;
  }

  __device__ __forceinline__ int64_t place(int i) const {
    return int64_t{work_.share} * row_count() + first_row_ + fragment_row(lane_index(), i);
  }

  template <class Element>
  __device__ __forceinline__ void store_as(Total& total, const Target& target) const {
    using Pair = std::conditional_t<kSplit<Element>, float2, uint32_t>;
    const int width = p_.operands.shape.width;
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Element* row = static_cast<Element*>(target.data) + place(i) * width;
#pragma unroll
        for (int j = 0; j < Total::kLaneColumns; j += 2) {
          const int column = fragment_column(lane_index(), j);
          visit(stored_[i] && column < width, reinterpret_cast<Pair*>(row + column), total.at[i][j],
                total.at[i][j + 1]);
        }
      }
    };
    if (K::kPass == Pass::kInputGradient && target.add) {
      for_each_pair([](bool inside, const Pair* pair, float& first, float& second) {
        const Pair old = inside ? *pair : Pair{};
        if constexpr (kSplit<Element>) {
          first += old.x, second += old.y;
        } else {
          first += unpack_pair<Element>(old, false), second += unpack_pair<Element>(old, true);
        }
      });
    }
    for_each_pair([](bool inside, Pair* pair, float first, float second) {
      if constexpr (kSplit<Element>) {
        if (inside) *pair = {first, second};
      } else {
        if (inside) *pair = pack_pair<Element>(first, second);
      }
    });
  }

  const PassParams& p_;
  BlockWork work_;
  int first_row_;
  float probes_[2] = {};  // zero, or NaN
  bool stored_[2] = {};
  uint32_t spoilt_rows_ = 0;  // bit 4 * quad + i is for the quad's row i
};

}  // namespace tileformer::feed_forward
