// From ATen tensors to what the kernels take. Inside the ops, an undefined tensor is an absent one.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>

#include <optional>

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/integer.h"

namespace tileformer {

using at::ScalarType;
using at::Tensor;
using MaybeTensor = std::optional<Tensor>;  // an argument that Python may give as None
using MaybeDtype = std::optional<ScalarType>;

inline MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : MaybeTensor();
}
inline Tensor or_absent(const MaybeTensor& tensor) { return tensor.value_or(Tensor()); }

// Opens every op: makes the input's device current, and keeps autograd out of the op's own tensors.
class OpScope {
 public:
  explicit OpScope(const Tensor& input);

 private:
  c10::cuda::CUDAGuard device_;
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

cudaStream_t current_stream();

DType kernel_dtype(ScalarType dtype);
ScalarType scalar_type(DType dtype);
inline DType dtype_of(const Tensor& tensor) { return kernel_dtype(tensor.scalar_type()); }

// On the current device.
Tensor allocate(at::IntArrayRef sizes, ScalarType dtype);

// Scratch on the current device and stream, without the cost of a tensor.
c10::DataPtr allocate_bytes(size_t bytes);

// Shaped like `like`, but for the last axis.
Tensor allocate_rows(const Tensor& like, int64_t width, ScalarType dtype);

// For the tests: fills what the ops allocate with NaN, so that an element left unwritten shows.
void fill_allocations(bool with_nan);

// Another look at a tensor's memory, of which autograd knows nothing.
Tensor view_of(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides,
               int64_t offset);

// Its memory does not hold its values: a negated view, or autograd's zeros, which have none.
inline bool is_lazy(const Tensor& tensor) { return tensor.is_neg() || tensor._is_zerotensor(); }

inline Tensor resolved(const Tensor& tensor) { return is_lazy(tensor) ? tensor.clone() : tensor; }

// Whether its memory holds its values, from an address that is a multiple of `bytes`.
bool is_aligned(const Tensor& tensor, int64_t bytes = kVectorBytes);

// Contiguous and 16-byte aligned, by a copy if need be. So the choice of kernel, and with it the
// rounding, never depends on how an argument happens to lie in memory.
Tensor dense(const Tensor& tensor);
inline Tensor dense(const MaybeTensor& tensor) { return tensor ? dense(*tensor) : Tensor(); }

// Whether this handle is the only way to the tensor's memory.
inline bool is_sole_owner(const Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1;
}

// The one way from a tensor to a kernel's pointer; null for an absent one. `dtype` is what the
// kernel will take it for, and this raises unless the GPU's memory holds such elements there.
void* address(const Tensor& tensor, ScalarType dtype);
inline void* address(const Tensor& tensor, DType dtype) {
  return address(tensor, scalar_type(dtype));
}

// The same, for a pointer that has a type. `Stored` is for a struct, which is made of those.
template <class T, class Stored = T>
T* pointer_to(const Tensor& tensor) {
  return static_cast<T*>(address(tensor, c10::CppTypeToScalarType<Stored>::value));
}

// The product of all sizes but the last.
int64_t row_count(const Tensor& tensor);

// These pass an absent tensor.
void check_device(const Tensor& tensor, const char* name);
void check_shape(const Tensor& tensor, const char* name, at::IntArrayRef sizes);
void check_dtype(const Tensor& tensor, const char* name, ScalarType dtype);

// int64 from the generator of `like`'s device, on that device.
Tensor draw_seed(const Tensor& like, int64_t count = 1);

}  // namespace tileformer
