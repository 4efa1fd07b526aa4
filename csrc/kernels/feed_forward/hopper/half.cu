#include "kernels/feed_forward/hopper/passes.cuh"

namespace tileformer::feed_forward {

void launch_half_pass(Pass pass, const PassParams& params, cudaStream_t stream) {
  with_half_type(params.operands.shape.dtype,
                 [&]<class T>(T) { launch_pass<T>(pass, params, stream); });
}

}  // namespace tileformer::feed_forward
