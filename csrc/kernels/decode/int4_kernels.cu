#include "kernels/decode/int4_products.cuh"
#include "kernels/decode/kernel.cuh"

namespace tileformer::decode {

KernelChoice int4_kernel(const AttentionParams& params) {
  return with_warp_shape(params, [&]<int kSize, int kBlocks>(cute::C<kSize>, cute::C<kBlocks>) {
    const int groups = params.format.groups;
    if (groups == 1) return describe_kernel<Int4Products<kSize, 1, kBlocks>>();
    if (groups == 2) return describe_kernel<Int4Products<kSize, 2, kBlocks>>();
    require(groups == 4, "an INT4 row has 1, 2 or 4 groups");
    return describe_kernel<Int4Products<kSize, 4, kBlocks>>();
  });
}

}  // namespace tileformer::decode
