// What the ops ask of the current GPU when they choose a kernel.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>

namespace tileformer {

inline const cudaDeviceProp& gpu() { return *at::cuda::getCurrentDeviceProperties(); }

// Code for sm_90a runs on no other compute capability, later ones included.
inline bool on_hopper() { return gpu().major == 9 && gpu().minor == 0; }

}  // namespace tileformer
