// The element types that kernels serve.
#pragma once

#include <cstdint>

namespace tileformer {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// A vector whose type is a run-time branch: biases and norm weights, which are too small a share
// of a kernel's traffic to be worth a template parameter. `data` is null when there is none.
struct AnyVector {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
};

}  // namespace tileformer
