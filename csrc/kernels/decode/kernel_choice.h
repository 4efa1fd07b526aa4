// The built forms of the decode attention kernel.
#pragma once

#include "kernels/decode/decode.h"

namespace tileformer::decode {

struct KernelChoice {
  void (*kernel)(AttentionParams, Plan);
  KernelShape shape;
  int shared_bytes;
};

KernelChoice int4_kernel(const AttentionParams& params);
KernelChoice half_kernel(const AttentionParams& params);

}  // namespace tileformer::decode
