#include "kernels/decode/half_products.cuh"
#include "kernels/decode/kernel.cuh"

namespace tileformer::decode {

KernelChoice half_kernel(const AttentionParams& params) {
  return with_warp_shape(params, [&]<int kSize, int kBlocks>(cute::C<kSize>, cute::C<kBlocks>) {
    return params.dtype == DType::kFloat16
               ? describe_kernel<HalfProducts<__half, kSize, kBlocks>>()
               : describe_kernel<HalfProducts<__nv_bfloat16, kSize, kBlocks>>();
  });
}

}  // namespace tileformer::decode
