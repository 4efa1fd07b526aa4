#include "common/launch.h"

#include <cuda.h>

namespace tileformer {
namespace {

int imitated_multiprocessors = 0;

}  // namespace

int multiprocessor_count() {
  return imitated_multiprocessors > 0 ? imitated_multiprocessors
                                      : device_attribute(cudaDevAttrMultiProcessorCount);
}

void imitate_multiprocessors(int count) { imitated_multiprocessors = count; }

void* driver_function(const char* name, int since_version) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, since_version, cudaEnableDefault),
             name);
  if (function == nullptr)
    throw std::runtime_error(std::string("tileformer: the CUDA driver has no ") + name);
  return function;
}

// Setting the device binds its primary context, which must not replace one of the caller's own.
void ensure_context() {
  static const auto get_current =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  if (get_current(&context) != CUDA_SUCCESS || context == nullptr)
    check_cuda(cudaSetDevice(current_device()), "cudaSetDevice");
}

bool is_in_green_context(cudaStream_t stream) {
  static const auto get_green = reinterpret_cast<decltype(&cuStreamGetGreenCtx)>([] {
    constexpr int kSinceVersion = 12040;  // older drivers have no green contexts
    int version = 0;
    check_cuda(cudaDriverGetVersion(&version), "cudaDriverGetVersion");
    return version < kSinceVersion ? nullptr
                                   : driver_function("cuStreamGetGreenCtx", kSinceVersion);
  }());
  CUgreenCtx green = nullptr;
  return get_green != nullptr && get_green(stream, &green) == CUDA_SUCCESS && green != nullptr;
}

}  // namespace tileformer
