#include "layer/steps/heads.h"

#include <algorithm>

#include "kernels/norm/heads.h"

namespace tileformer::layer {
namespace {

// Those that a step changes, which come first.
int changed_runs(const HeadSteps& steps) {
  return static_cast<int>(std::ranges::count_if(
      steps.runs, [](const HeadSteps::Run& run) { return run.rotates || run.norm; }));
}

HeadParams describe_heads(Launcher& at, const HeadSteps& steps, int run_count, const Buffer& source,
                          const Buffer& target) {
  HeadParams p{
      .tokens = target.rows,
      .pitch = target.columns,
      .head_size = static_cast<int>(steps.head_size),
      .dtype = target.dtype,
      .tables = {at.vector(steps.cosines), at.vector(steps.sines),
                 std::max<int64_t>(steps.cosines.rows, 1), static_cast<int>(steps.cosines.columns)},
      .run_count = run_count,
      .source = at.read(source, target.dtype),
      .target = at.write(target, target.dtype)};
  int64_t column = 0;
  for (int i = 0; i < run_count; ++i) {
    const auto& [heads, rotates, norm] = steps.runs[i];
    HeadRun& run = p.runs[i] = {std::exchange(column, column + heads * steps.head_size),
                                static_cast<int>(heads), rotates};
    if (!norm) continue;
    run.norm = norm->weights.kind;
    run.weight = at.vector(norm->weights.weight), run.bias = at.vector(norm->weights.bias);
    run.weight_offset = static_cast<float>(norm->weights.weight_offset);
    run.eps = static_cast<float>(norm->weights.eps);
  }
  return p;
}

}  // namespace

void prepare_heads(Planner& planner, const HeadSteps& steps, const Buffer& source,
                   const Buffer& target) {
  const int count =
      source.id == target.id ? changed_runs(steps) : static_cast<int>(steps.runs.size());
  if (count == 0) return;
  planner.add("heads", [=](Launcher& at) {
    at.launch(launch_prepare_heads, describe_heads(at, steps, count, source, target));
  });
}

void differentiate_heads(Planner& planner, const HeadSteps& steps, const Buffer& source,
                         const Buffer& gradient, VectorSums& sums) {
  const int count = changed_runs(steps);
  if (count == 0) return;
  const int64_t rows = head_partial_rows(gradient.rows, static_cast<int>(steps.head_size),
                                         planner.gpu().multiprocessors);
  std::array<std::pair<Buffer, Buffer>, HeadParams::kMostRuns> partials;
  for (int i = 0; i < count; ++i) {
    if (const std::optional<NormOperands>& norm = steps.runs[i].norm)
      partials.at(i) = {sums.partials_for(norm->grad_weight, rows),
                        sums.partials_for(norm->grad_bias, rows)};
  }
  planner.add("heads gradient", [=](Launcher& at) {
    at.read(gradient, gradient.dtype);
    HeadParams p = describe_heads(at, steps, count, source, gradient);
    p.partial_rows = rows;
    for (int i = 0; i < count; ++i) {
      p.runs[i].weight_partials = at.write(partials.at(i).first);
      p.runs[i].bias_partials = at.write(partials.at(i).second);
    }
    at.launch(launch_prepare_heads_backward, p);
  });
}

}  // namespace tileformer::layer
