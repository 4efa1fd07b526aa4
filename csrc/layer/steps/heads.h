// Norms and rotary positions on the heads of a projection, which is by token.
#pragma once

#include <optional>

#include "common/head_steps.h"
#include "layer/steps/linear.h"

namespace tileformer::layer {

struct HeadSteps {
  struct Run {
    int64_t heads = 0;
    bool rotates = false;
    std::optional<NormOperands> norm;
  };

  int64_t head_size;
  Buffer cosines;  // [rows, size]: see RotationTables
  Buffer sines;
  std::vector<Run> runs;  // side by side
};

// Fills in the first of the runs as kernels take them, and returns the tables.
RotationTables describe_runs(Launcher& at, const HeadSteps& steps, std::span<HeadRun> runs);

// `target` may be the source itself. These add no step where there is nothing to do.
void prepare_heads(Planner& planner, const HeadSteps& steps, const Buffer& source,
                   const Buffer& target);

// That, on linear(input). `product` is for what comes before the steps, and may be `target` itself.
void project_heads(Planner& planner, const Linear& linear, const Operand& given,
                   const HeadSteps& steps, const Buffer& product, const Buffer& target,
                   bool is_repeat);

// In place. Only norms need the source.
void differentiate_heads(Planner& planner, const HeadSteps& steps, const Buffer& source,
                         const Buffer& gradient, VectorSums& sums);

}  // namespace tileformer::layer
