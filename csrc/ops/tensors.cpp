#include "ops/tensors.h"

#include <ATen/Context.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/accumulate.h>

namespace tileformer {

OpScope::OpScope(const Tensor& input) : device_(input.device()) {}

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream(); }

DType kernel_dtype(ScalarType dtype) {
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  if (dtype == at::kHalf) return DType::kFloat16;
  TORCH_CHECK(dtype == at::kFloat, "tileformer: got a tensor of dtype ", dtype,
              ", but the kernels take Float, BFloat16 or Half");
  return DType::kFloat32;
}

Tensor allocate(at::IntArrayRef sizes, ScalarType dtype) {
  // The dispatcher costs more than the allocation, and adds only deterministic mode's NaN fill.
  if (at::globalContext().deterministicAlgorithms()) {
    return at::empty(sizes, at::TensorOptions(at::kCUDA).dtype(dtype));
  }
  return at::detail::empty_cuda(sizes, dtype, at::Device(at::kCUDA), std::nullopt);
}

c10::DataPtr allocate_bytes(size_t bytes) {
  return c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

Tensor allocate_rows(const Tensor& like, int64_t width, ScalarType dtype) {
  at::DimVector sizes(like.sizes());
  sizes.back() = width;
  return allocate(sizes, dtype);
}

Tensor dense(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  const bool ready =
      tensor.is_contiguous() && !tensor.is_neg() && vector_aligned(tensor.const_data_ptr());
  return ready ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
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

Tensor draw_seed(const Tensor& like) {
  const OpScope scope(like);
  return allocate({1}, at::kLong).random_();
}

Dropout dropout_at(DropoutSite site, double rate, const Tensor& seed) {
  TORCH_CHECK_VALUE(rate >= 0 && rate <= 1,
                    "tileformer: dropout probability has to be between 0 and 1, but got ", rate);
  TORCH_CHECK(rate == 0 || seed.defined(), "tileformer: dropout needs a seed");
  return Dropout::with_rate(rate, static_cast<const uint64_t*>(address(seed)), site);
}

}  // namespace tileformer
