#include "ops/gemm.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "common/launch.h"
#include "ops/split_gemm.h"

namespace tileformer {
namespace {

int address_alignment(const void* data, uintptr_t most = kVectorBytes) {
  return static_cast<int>(std::gcd(reinterpret_cast<uintptr_t>(data), most));
}

int bias_alignment(const void* bias) {
  constexpr uintptr_t kStrictest = 256;  // that cuBLASLt asks of any pointer
  return bias != nullptr ? address_alignment(bias, kStrictest) : 0;
}

// A thread keeps its handle for life, but PyTorch looks it up, and a workspace, on every call.
cublasLtHandle_t current_handle() {
  thread_local std::array<cublasLtHandle_t, C10_COMPILE_TIME_MAX_GPUS> handles{};
  cublasLtHandle_t& handle = handles.at(current_device());
  if (handle == nullptr) handle = at::cuda::getCurrentCUDABlasLtHandle();
  return handle;
}

// A sum of no terms, which cuBLASLt does not take.
void write_empty_product(const Matrix& result, const GemmTerms& terms) {
  TORCH_INTERNAL_ASSERT(!terms.bias.defined());
  const size_t bytes =
      result.batch * result.rows * result.layout.pitch * c10::elementSize(result.dtype);
  const void* addend = address(terms.addend, result.dtype);
  if (addend == result.data) return;
  check_cuda(addend == nullptr ? cudaMemsetAsync(result.data, 0, bytes, current_stream())
                               : cudaMemcpyAsync(result.data, addend, bytes,
                                                 cudaMemcpyDeviceToDevice, current_stream()),
             "writing an empty product");
}

}  // namespace

bool tf32_allowed() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

Matrix Matrix::flat(const Tensor& tensor) {
  void* data = address(tensor, tensor.scalar_type());
  const int64_t columns = tensor.size(-1);
  return {data,    tensor.scalar_type(),
          1,       row_count(tensor),
          columns, {.pitch = columns, .address_alignment = address_alignment(data)}};
}

Matrix Matrix::batched(const Tensor& tensor) {
  Matrix matrix = flat(tensor);
  matrix.batch = c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 2));
  matrix.rows = tensor.size(-2);
  // A contiguous tensor's stride means nothing along an axis of one element.
  if (!tensor.is_contiguous()) matrix.layout.pitch = tensor.stride(-2);
  matrix.layout.batch_stride = matrix.rows * matrix.layout.pitch;
  return matrix;
}

Matrix Matrix::for_output(const Weight& weight) {
  Matrix matrix = flat(weight).transposed();
  matrix.parts = weight.parts_for_output;
  return matrix;
}

Matrix Matrix::for_gradient(const Weight& weight) {
  Matrix matrix = flat(weight);
  matrix.parts = weight.parts_for_gradient;
  return matrix;
}

Matrix Matrix::transposed() const {
  Matrix other = *this;
  std::swap(other.rows, other.columns);
  other.layout.transposed = !layout.transposed;
  return other;
}

void gemm(const Matrix& a, const Matrix& b, const Matrix& result, const GemmTerms& terms) {
  TORCH_CHECK(a.dtype == b.dtype && (result.dtype == a.dtype || result.dtype == at::kFloat),
              "tileformer: a product of ", a.dtype, " and ", b.dtype, " cannot give ",
              result.dtype);
  TORCH_INTERNAL_ASSERT(a.columns == b.rows && a.rows == result.rows &&
                        b.columns == result.columns);
  if (result.batch == 0 || result.rows == 0 || result.columns == 0) return;
  if (a.columns == 0) return write_empty_product(result, terms);
  if (try_split_gemm(a, b, result, terms)) return;
  const void* bias = address(terms.bias, result.dtype);
  GemmParams params{.handle = current_handle(),
                    .shape = {.m = a.rows,
                              .n = b.columns,
                              .k = a.columns,
                              .batch = result.batch,
                              .a = a.layout,
                              .b = b.layout,
                              .d = result.layout,
                              .input_dtype = kernel_dtype(a.dtype),
                              .output_dtype = kernel_dtype(result.dtype),
                              .bias_alignment = bias_alignment(bias),
                              .allow_tf32 = a.dtype == at::kFloat && tf32_allowed()},
                    .a = a.data,
                    .b = b.data,
                    .c = address(terms.addend, result.dtype),
                    .d = result.data,
                    .bias = bias,
                    .alpha = static_cast<float>(terms.alpha)};
  const c10::DataPtr workspace = allocate_bytes(gemm_workspace_bytes(params.handle, params.shape));
  params.workspace = workspace.get();
  launch_gemm(params, current_stream());
}

Tensor batched_product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                       double alpha) {
  const OpScope scope(a);
  check_device(b, "the second operand");
  check_dtype(b, "the second operand", a.scalar_type());
  const Tensor dense_a = dense(a);
  const Tensor dense_b = dense(b);
  const auto operand = [](const Tensor& tensor, bool transpose) {
    return transpose ? Matrix::batched(tensor).transposed() : Matrix::batched(tensor);
  };
  const Matrix left = operand(dense_a, transpose_a);
  const Matrix right = operand(dense_b, transpose_b);
  at::DimVector sizes(a.sizes().slice(0, a.dim() - 2));
  sizes.append({left.rows, right.columns});
  Tensor result = allocate(sizes, a.scalar_type());
  gemm(left, right, Matrix::batched(result), {.alpha = alpha});
  return result;
}

}  // namespace tileformer
