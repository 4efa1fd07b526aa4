#include "kernels/feed_forward/hopper/passes.cuh"

namespace tileformer::feed_forward {

void launch_float32_pass(Pass pass, const PassParams& params, cudaStream_t stream) {
  launch_pass<float>(pass, params, stream);
}

}  // namespace tileformer::feed_forward
