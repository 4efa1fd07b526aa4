// A gate on one pack, for its own kernel and for the GEMM's epilogues. `factor(i)` is dropout's.
#pragma once

#include "common/activation.cuh"
#include "common/pack.cuh"

namespace tileformer {

template <class T>
struct GatePacks {
  Pack<T> gate;
  Pack<T> other;

  template <class Function, class Factor>
  __device__ __forceinline__ Pack<T> hidden(Function function, Factor factor) const {
    float values[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      values[i] = function.value(gate[i], 1.f) * (other[i] * factor(i));
    return Pack<T>(values);
  }

  template <class Function, class Factor>
  __device__ __forceinline__ GatePacks gradients(Function function, Factor factor,
                                                 const Pack<T>& grad_hidden) const {
    float of_gate[kPackSize], of_other[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float grad = grad_hidden[i] * factor(i);
      of_gate[i] = function.backward(gate[i], grad * other[i]);
      of_other[i] = function.value(gate[i], 1.f) * grad;
    }
    return {Pack<T>(of_gate), Pack<T>(of_other)};
  }
};

}  // namespace tileformer
