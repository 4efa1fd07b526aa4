// Giving a plan its memory, and launching it.
#pragma once

#include "layer/plan.h"

namespace tileformer::layer {

// The caller's side of a plan's allocations. Memory belongs to the queue's stream.
class Memory {
 public:
  virtual ~Memory() = default;

  // Aligned to 16 bytes if it is given, and otherwise to kBufferAlignment.
  virtual void* acquire(int index, const Allocation& allocation) = 0;
  virtual void release_scratch(int index) = 0;
};

void run(const Plan& plan, Memory& memory, const Queue& queue);

// The same, for a plan that is kept: once it has come back with the same addresses, as a replay.
void run_or_replay(const Plan& plan, Memory& memory, const Queue& queue);

}  // namespace tileformer::layer
