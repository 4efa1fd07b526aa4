#include "common/hopper/tensor_map.h"

#include "common/launch.h"

namespace tileformer::hopper {
namespace {

// Through the runtime, since linking libcuda would stop the import on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                              cudaEnableDefault),
             "looking up cuTensorMapEncodeTiled");
  require(function != nullptr, "the CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMapSwizzle swizzle_for(int panel_columns) {
  if (panel_columns == 64) return CU_TENSOR_MAP_SWIZZLE_128B;
  return panel_columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

}  // namespace

CUtensorMap tensor_map(const StridedTensor& tensor, int box_rows, int panel_columns) {
  static const auto encode = find_encoder();
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 3> byte_strides{};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    sizes[axis] = tensor.sizes[axis];
    if (axis > 0) byte_strides[axis - 1] = tensor.strides[axis - 1] * sizeof(uint16_t);
  }
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(panel_columns),
                                      static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map{};
  const auto fill = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(),
                  const_cast<void*>(tensor.data), sizes.data(), byte_strides.data(), box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(panel_columns),
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = fill();
  if (status ==
      CUDA_ERROR_INVALID_CONTEXT) {  // on one of autograd's threads, before its first launch
    check_cuda(cudaSetDevice(current_device()), "cudaSetDevice");
    status = fill();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tileformer: cuTensorMapEncodeTiled failed with CUresult " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace tileformer::hopper
