// Preloaded for initcheck, which does not see what cuBLAS writes by TMA, and would take every read
// of it for a fault. This zeroes a GEMM's output first, unless the GEMM is to add to it.
#include <cublasLt.h>
#include <dlfcn.h>

#include <string>

namespace {

// From the library that PyTorch has loaded.
template <class Function>
Function* find(const char* library, int release, const char* name) {
  const std::string file = std::string(library) + ".so." + std::to_string(release);
  return reinterpret_cast<Function*>(dlsym(dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD), name));
}

template <class Value>
Value read(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name) {
  Value value{};
  size_t written = 0;
  find<decltype(cublasLtMatrixLayoutGetAttribute)>(
      "libcublasLt", CUBLAS_VER_MAJOR, "cublasLtMatrixLayoutGetAttribute")(layout, name, &value,
                                                                           sizeof(value), &written);
  return value;
}

}  // namespace

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  if (*static_cast<const float*>(beta) == 0) {
    const size_t size = read<uint32_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_TYPE) == CUDA_R_32F ? 4 : 2;
    const auto lines = read<uint64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_COLS) *
                       read<int32_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    const auto pitch = size * read<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_LD);
    const auto width = size * read<uint64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    find<decltype(cudaMemsetAsync)>("libcudart", CUBLAS_VER_MAJOR, "cudaMemsetAsync")(
        d, 0, (lines - 1) * pitch + width, stream);
  }
  return find<decltype(cublasLtMatmul)>("libcublasLt", CUBLAS_VER_MAJOR, "cublasLtMatmul")(
      handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm,
      workspace, workspace_bytes, stream);
}
