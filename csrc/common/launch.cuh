// Launching a kernel so that its start-up overlaps the end of the one before it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "common/launch.h"

namespace tileformer {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
};

// Every kernel calls this before it touches global memory.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only code built for compute capability 9.0 or later waits for its predecessor by itself. A build
// has PTX for its newest architecture alone, so such a GPU never runs the older code instead.
inline bool kernels_wait_by_themselves() {
  return std::max({__CUDA_ARCH_LIST__}) >= 900 &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
}

template <class... Parameters, class... Arguments>
void launch_kernel(const char* name, void (*kernel)(Parameters...), LaunchShape shape,
                   cudaStream_t stream, const Arguments&... arguments) {
  if (shape.grid.x == 0) return;
  allow_shared_bytes(name, reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes),
                                  stream,     &overlap,    kernels_wait_by_themselves() ? 1U : 0U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace tileformer
