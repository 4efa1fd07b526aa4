// What every launcher needs: errors as exceptions, a checked grid size, and the GPU's width.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <limits>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace tileformer {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(std::string("tileformer: ") + message);
}

inline void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch, ours or PyTorch's, would report it again
  throw std::runtime_error(std::string("tileformer: ") + action +
                           " failed: " + cudaGetErrorString(status));
}

inline unsigned grid_size(int64_t blocks) {
  require(blocks <= std::numeric_limits<int32_t>::max(),
          "the problem needs more than 2^31 - 1 thread blocks");
  return static_cast<unsigned>(blocks);
}

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, current_device()), "cudaDeviceGetAttribute");
  return value;
}

int multiprocessor_count();

// For tests: from now on that count is this one, or with 0 the GPU's own.
void imitate_multiprocessors(int count);

// Through the runtime, since linking libcuda would stop the import on a machine without a driver.
void* driver_function(const char* name, int since_version = 12000);

// The driver and cuBLASLt need one, and autograd's threads have none before their first launch.
void ensure_context();

// Whether the stream is confined to some of the multiprocessors. The null stream stands for the
// thread's current context.
bool is_in_green_context(cudaStream_t stream);

// Each thread asks once a device, so a kernel's first call must give the most that it will use.
inline void allow_shared_bytes(const char* name, const void* kernel, int bytes) {
  constexpr int kBytesWithoutAsking = 48 * 1024;
  if (bytes <= kBytesWithoutAsking) return;
  thread_local std::set<std::pair<const void*, int>> allowed;
  const std::pair key(kernel, current_device());
  if (allowed.contains(key)) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             name);
  allowed.insert(key);
}

}  // namespace tileformer
