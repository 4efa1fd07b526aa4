#include "layer/steps/fp8.h"

#include "kernels/fp8/hopper/quantise.h"
#include "kernels/fp8/hopper/weight_gradients.h"
#include "tuning/fp8.h"

namespace tileformer::layer {
namespace {

// `describe(launcher, job)` gives a job as the kernel takes it.
template <class Job, class KernelJob, class Describe>
void add_fp8_launches(Planner& planner, const char* name, std::vector<Job>& all,
                      void (*launch)(const hopper::Fp8Jobs<KernelJob>&, cudaStream_t),
                      Describe describe) {
  in_launches_of(hopper::kMostFp8Jobs, std::exchange(all, {}), [&](std::vector<Job> jobs) {
    planner.add(name, [=, jobs = std::move(jobs)](Launcher& at) {
      hopper::Fp8Jobs<KernelJob> params;
      for (const Job& job : jobs) params.all[params.count++] = describe(at, job);
      at.launch(launch, params);
    });
  });
}

int64_t rows_of_all(std::span<const Buffer> sources) {
  int64_t rows = 0;
  for (const Buffer& source : sources) rows += source.rows;
  return rows;
}

}  // namespace

Fp8Buffer Quantisations::joined(std::span<const Buffer> sources, Fp8Buffer target) {
  if (!target) {
    target = Fp8Buffer::temporary(planner_, "in FP8", rows_of_all(sources), sources[0].columns,
                                  Scaled::kByRow);
  }
  int64_t row = 0;
  for (const Buffer& source : sources)
    jobs_.push_back({source, target, std::exchange(row, row + source.rows)});
  return target;
}

void Quantisations::find_common_scale(const Fp8Buffer& matrix, const Buffer& exponent) {
  common_scales_.emplace_back(matrix, exponent);
}

void Quantisations::finish() {
  add_fp8_launches(
      planner_, "quantise", jobs_, hopper::launch_quantise_rows, [](Launcher& at, const Job& job) {
        return hopper::RowsJob{at.vector(job.source), job.source.rows, job.source.columns,
                               job.target.write(at, job.first_row)};
      });
  add_fp8_launches(planner_, "common scales", common_scales_, hopper::launch_common_scales,
                   [](Launcher& at, const std::pair<Fp8Buffer, Buffer>& job) {
                     return hopper::CommonScaleJob{job.first.read(at).exponents, job.first.rows(),
                                                   at.write<uint32_t>(job.second)};
                   });
}

Operand with_fp8(Planner& planner, Operand operand, const Fp8Buffer& target) {
  if (operand.fp8) return operand;
  Quantisations quantisations(planner);
  operand.fp8 = quantisations.of(operand.plain, target);
  quantisations.finish();
  return operand;
}

Fp8Buffer quantise_gradient(Planner& planner, const Buffer& gradient, const Buffer& sum,
                            VectorSums& sums) {
  const Fp8Buffer target =
      Fp8Buffer::temporary(planner, "in FP8", gradient.rows, gradient.columns, Scaled::kByGroups);
  const int64_t rows =
      hopper::groups_partial_rows(gradient.rows, gradient.columns, planner.gpu().multiprocessors);
  const Buffer partials = sums.partials_for(sum, rows);
  planner.add("quantise", [=](Launcher& at) {
    at.launch(hopper::launch_quantise_groups,
              hopper::GroupsParams{at.vector(gradient), gradient.rows, gradient.columns,
                                   target.write(at), rows, at.write(partials)});
  });
  return target;
}

Buffer Transpositions::room_for(int64_t rows, int64_t columns) {
  return planner_.temporary("transposed in FP8", columns,
                            ceil_div(round_up(rows, kVectorBytes), sizeof(float)), DType::kFloat32);
}

Buffer Transpositions::of_values(const Fp8Buffer& matrix) {
  const Buffer target = room_for(matrix.rows(), matrix.columns);
  jobs_.push_back({matrix.storage, matrix.columns, {}, target});
  return target;
}

Buffer Transpositions::quantised(std::span<const Buffer> sources, const Buffer& exponent) {
  const Buffer target = room_for(rows_of_all(sources), sources[0].columns);
  Buffer part = target;
  for (const Buffer& source : sources) {
    jobs_.push_back({source, source.columns, exponent, part});
    part.offset += source.rows;
  }
  return target;
}

void Transpositions::finish() {
  add_fp8_launches(planner_, "transpose", jobs_, hopper::launch_transpose,
                   [](Launcher& at, const Job& job) {
                     return hopper::TransposeJob{at.vector(job.source),
                                                 at.read<uint32_t>(job.exponent),
                                                 job.source.rows,
                                                 job.columns,
                                                 at.write<uint8_t>(job.target),
                                                 job.target.columns * size_of(job.target.dtype)};
                   });
}

void Fp8WeightGradients::add(const Fp8Buffer& left, const Fp8Buffer& right, const Buffer& result) {
  const bool swaps = left.scaled == Scaled::kByRow &&
                     (right.scaled != Scaled::kByRow || left.columns < right.columns);
  const Job& job =
      jobs_.emplace_back(Job{swaps ? right : left, swaps ? left : right, result, swaps});
  require(job.narrow.scaled == Scaled::kByRow, "a transposed operand has one scale for each token");
}

void Fp8WeightGradients::finish() {
  Transpositions transpositions(planner_);
  for (Job& job : jobs_) job.transposed_narrow = transpositions.of_values(job.narrow);
  transpositions.finish();
  in_launches_of(hopper::kMostWeightGradients, std::exchange(jobs_, {}),
                 [&](std::vector<Job> jobs) {
                   hopper::WeightGradientParams sizes;
                   for (size_t i = 0; i < jobs.size(); ++i) {
                     sizes.jobs[i] = {.tokens = static_cast<int>(jobs[i].wide.rows()),
                                      .wide_columns = static_cast<int>(jobs[i].wide.columns),
                                      .narrow_columns = static_cast<int>(jobs[i].narrow.columns),
                                      .dtype = jobs[i].result.dtype,
                                      .is_transposed = jobs[i].is_transposed};
                   }
                   sizes.tiles = tuning::share_tiles(sizes.jobs, planner_.gpu().multiprocessors);
                   const Buffer scratch =
                       planner_.scratch("shares", sizes.tiles.scratch_floats() * sizeof(float));
                   planner_.add("FP8 weight gradients", [=, jobs = std::move(jobs)](Launcher& at) {
                     hopper::WeightGradientParams params = sizes;
                     for (size_t i = 0; i < jobs.size(); ++i) {
                       hopper::WeightGradient& job = params.jobs[i];
                       job.wide = jobs[i].wide.read(at);
                       job.narrow = at.read<uint8_t>(jobs[i].transposed_narrow);
                       job.narrow_exponents = jobs[i].narrow.read(at).exponents;
                       job.result = at.write(jobs[i].result, job.dtype);
                     }
                     params.scratch = at.write(scratch);
                     at.launch(hopper::launch_weight_gradients, params);
                   });
                 });
}

}  // namespace tileformer::layer
