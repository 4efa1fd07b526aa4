// Finding memory for a plan's temporaries.
#pragma once

#include "layer/plan.h"

namespace tileformer::layer {

// Gives each one its allocation and offset, and each allocation its steps. A pass of up to
// `host_bound_bytes` is always pooled.
void place_temporaries(Plan& plan, int64_t host_bound_bytes);

// The most that the pass holds at once, with what it is given to spend.
int64_t peak_bytes(const Plan& plan);

}  // namespace tileformer::layer
