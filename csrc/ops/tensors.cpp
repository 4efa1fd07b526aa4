#include "ops/tensors.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/accumulate.h>

#include <atomic>

namespace tileformer {
namespace {

std::atomic<bool>& fills_allocations() {
  static std::atomic<bool> flag = false;
  return flag;
}

// All ones are NaN in every type.
void fill_with_nan(void* data, size_t bytes) {
  if (bytes == 0) return;
  at::from_blob(data, {static_cast<int64_t>(bytes)}, at::TensorOptions(at::kCUDA).dtype(at::kByte))
      .fill_(0xff);
}

}  // namespace

OpScope::OpScope(const Tensor& input) : device_(input.device()) {}

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream(); }

DType kernel_dtype(ScalarType dtype) {
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  if (dtype == at::kHalf) return DType::kFloat16;
  TORCH_CHECK(dtype == at::kFloat, "tileformer: got a tensor of dtype ", dtype,
              ", but the kernels take Float, BFloat16 or Half");
  return DType::kFloat32;
}

ScalarType scalar_type(DType dtype) {
  if (dtype == DType::kFloat32) return at::kFloat;
  return dtype == DType::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

void fill_allocations(bool with_nan) { fills_allocations() = with_nan; }

Tensor view_of(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
               int64_t offset) {
  // Called directly, since the dispatcher would cost several times as much as the view.
  return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
}

Tensor allocate(at::IntArrayRef sizes, ScalarType dtype) {
  // Not through the dispatcher, which costs more than the allocation.
  Tensor tensor = at::detail::empty_cuda(sizes, dtype, at::Device(at::kCUDA), std::nullopt);
  if (fills_allocations()) fill_with_nan(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

c10::DataPtr allocate_bytes(size_t bytes) {
  c10::DataPtr memory = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
  if (fills_allocations()) fill_with_nan(memory.get(), bytes);
  return memory;
}

Tensor allocate_rows(const Tensor& like, int64_t width, ScalarType dtype) {
  at::DimVector sizes(like.sizes());
  sizes.back() = width;
  return allocate(sizes, dtype);
}

bool is_aligned(const Tensor& tensor, int64_t bytes) {
  return !is_lazy(tensor) && reinterpret_cast<intptr_t>(tensor.const_data_ptr()) % bytes == 0;
}

Tensor dense(const Tensor& tensor) {
  if (!tensor.defined() || (tensor.is_contiguous() && is_aligned(tensor))) return tensor;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

void* address(const Tensor& tensor, ScalarType dtype) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.scalar_type() == dtype && tensor.is_cuda(), "tileformer: a tensor of shape ",
              tensor.sizes(), " is ", tensor.scalar_type(), " on ", tensor.device(),
              ", where a kernel takes ", dtype, " on the GPU");
  void* data = tensor.data_ptr();
  TORCH_CHECK(tensor.numel() == 0 || (tensor.storage().data() != nullptr && !is_lazy(tensor)),
              "tileformer: a tensor of shape ", tensor.sizes(), " has no memory with its values");
  return data;
}

int64_t row_count(const Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1));
}

void check_device(const Tensor& tensor, const char* name) {
  if (!tensor.defined()) return;
  const at::Device device(at::kCUDA, c10::cuda::current_device());
  TORCH_CHECK(tensor.device() == device, "tileformer: ", name, " is on ", tensor.device(),
              ", but must be on the input's device, ", device);
}

void check_shape(const Tensor& tensor, const char* name, at::IntArrayRef sizes) {
  TORCH_CHECK(!tensor.defined() || tensor.sizes() == sizes, "tileformer: ", name, " has shape ",
              tensor.sizes(), ", but must have shape ", sizes);
}

void check_dtype(const Tensor& tensor, const char* name, ScalarType dtype) {
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == dtype, "tileformer: ", name,
              " has dtype ", tensor.scalar_type(), ", but must have the input's dtype, ", dtype);
}

Tensor draw_seed(const Tensor& like, int64_t count) {
  const OpScope scope(like);
  return allocate({count}, at::kLong).random_();
}

}  // namespace tileformer
