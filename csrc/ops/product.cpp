#include "ops/product.h"

#include <c10/util/accumulate.h>

#include "layer/steps/gemm.h"
#include "ops/planning.h"

namespace tileformer {

Tensor batched_product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                       double alpha) {
  const OpScope scope(a);
  check_device(b, "the second operand");
  check_dtype(b, "the second operand", a.scalar_type());
  Launches op;
  const auto operand = [&](const Tensor& t, bool transpose) {
    const int64_t batch = c10::multiply_integers(t.sizes().slice(0, t.dim() - 2));
    const auto matrix =
        layer::Matrix::batched(op.matrix(dense(t)), batch, t.size(-2), t.size(-1), t.size(-1));
    return transpose ? matrix.transposed() : matrix;
  };
  const layer::Matrix left = operand(a, transpose_a), right = operand(b, transpose_b);
  at::DimVector sizes(a.sizes().slice(0, a.dim() - 2));
  sizes.append({left.rows, right.columns});
  Tensor result = allocate(sizes, a.scalar_type());
  layer::gemm(op.planner(), left, right, operand(result, false), {.alpha = alpha});
  op.run();
  return result;
}

}  // namespace tileformer
