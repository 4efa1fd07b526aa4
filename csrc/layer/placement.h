// Finding memory for a plan's temporaries.
#pragma once

#include "layer/plan.h"
#include "tuning/architectures.h"

namespace tileformer::layer {

// Gives each one its allocation and offset, and each allocation its steps.
void place_temporaries(Plan& plan, const tuning::Architecture& architecture);

// The most that the pass holds at once, with what it is given to spend.
int64_t peak_bytes(const Plan& plan);

}  // namespace tileformer::layer
