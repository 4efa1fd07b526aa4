// The single ops that models call most, recorded by autograd where they need a gradient. A node in
// Python would cost the host several times what PyTorch's own operator does.
#pragma once

#include <functional>
#include <vector>

#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/softmax.h"

namespace tileformer {

Tensor row_norm(bool is_rms, const Tensor& input, const MaybeTensor& weight,
                const MaybeTensor& bias, double eps);

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              MaybeDtype autocast_dtype);

Tensor softmax(const Tensor& input, int64_t axis);

// It draws the seed. Returns the output, and from materialised attention the weights.
std::vector<Tensor> attention(AttentionInputs inputs, const AttentionOptions& options);

// Their backwards on PyTorch's operators. The first three have the kernels' arguments, less a
// norm's kind. Attention's has both gradients, the inputs, and which of those are wanted.
struct OpReferences {
  using Gradients = std::vector<MaybeTensor>;
  using NormBackward =
      std::function<Gradients(Tensor, Tensor, Tensor, MaybeTensor, bool, MaybeDtype, MaybeDtype)>;

  NormBackward layer_norm;
  NormBackward rms_norm;
  std::function<Gradients(Tensor, MaybeTensor, MaybeTensor, MaybeDtype, MaybeDtype, MaybeDtype)>
      linear;
  std::function<ForEachGradient<MaybeTensor>(Gradients, AttentionInputs, ForEachGradient<bool>,
                                             AttentionOptions)>
      attention;
};

}  // namespace tileformer
