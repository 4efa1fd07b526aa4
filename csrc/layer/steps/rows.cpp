#include "layer/steps/rows.h"

#include <algorithm>

#include "kernels/activation/activation.h"
#include "kernels/cast/cast.h"
#include "kernels/norm/norm.h"
#include "kernels/reduce/column_sums.h"
#include "tuning/host.h"

namespace tileformer::layer {
namespace {

// The dtype of the first of them that is present.
DType first_dtype(std::initializer_list<Buffer> buffers) {
  return std::ranges::find_if(buffers, [](const Buffer& b) { return static_cast<bool>(b); })->dtype;
}

ActivationProblem describe(Launcher& at, const Pointwise& pointwise, const Buffer& x, DType x_dtype,
                           const Buffer& y) {
  return {.rows = y.rows,
          .width = y.columns,
          .x_dtype = x_dtype,
          .y_dtype = y.dtype,
          .x = at.read(x, x_dtype),
          .bias = at.vector(pointwise.bias),
          .activation = pointwise.activation,
          .dropout = at.dropout(pointwise.dropout),
          .scales = pointwise.scales(at)};
}

}  // namespace

Buffer Casts::joined(std::span<const Buffer> sources, Buffer target) {
  if (sources.empty()) return {};
  const Buffer& first = sources.front();
  const bool is_ready = first && first.dtype == dtype_ && first.offset % kVectorBytes == 0;
  if (!target && sources.size() == 1 && is_ready) return first;
  int64_t rows = 0;
  for (const Buffer& source : sources) rows += source.rows;
  if (!target) target = planner_.temporary("cast", rows, first.columns, dtype_);
  int64_t row = 0;
  for (const Buffer& source : sources)
    jobs_.push_back({source, target.part(std::exchange(row, row + source.rows), source.rows)});
  return target;
}

Buffer Casts::transposed(const Buffer& source, Buffer target) {
  if (!target) target = planner_.temporary("cast", source.columns, source.rows, dtype_);
  jobs_.push_back({source, target, true});
  return target;
}

void Casts::finish() {
  in_launches_of(CastParams::kMostJobs, jobs_, [&](std::vector<Job> jobs) {
    planner_.add("cast", [jobs = std::move(jobs), dtype = dtype_](Launcher& at) {
      CastParams params{.target_dtype = dtype};
      for (const auto& [source, target, transposes] : jobs) {
        params.jobs[params.job_count++] = {at.vector(source), at.write(target, dtype),
                                           source.size(), transposes ? source.columns : 0};
      }
      at.launch(launch_cast, params);
    });
  });
}

Buffer cast_now(Planner& planner, const Buffer& source, DType dtype, const Buffer& target) {
  Casts casts(planner, dtype);
  const Buffer result = casts.of(source, target);
  casts.finish();
  return result;
}

Buffer VectorSums::partials_for(const Buffer& gradient, int64_t rows) {
  if (!gradient) return {};
  const Buffer partials =
      planner_.temporary("partial sums", rows, gradient.size(), DType::kFloat32);
  add(partials, gradient);
  return partials;
}

void VectorSums::finish() {
  in_launches_of(ColumnSumParams::kMostJobs, jobs_, [&](auto jobs) {
    planner_.add("column sums", [jobs = std::move(jobs)](Launcher& at) {
      ColumnSumParams params;
      for (const auto& [partials, sums] : jobs) {
        params.jobs[params.job_count++] = {at.vector(partials), partials.rows, partials.columns,
                                           at.write(sums, sums.dtype), sums.dtype};
      }
      at.launch(launch_column_sums, params);
    });
  });
}

void apply_pointwise(Planner& planner, const Pointwise& pointwise, const Buffer& x,
                     const Buffer& residual, const Buffer& y) {
  planner.add("pointwise", [=](Launcher& at) {
    at.launch(launch_activation_forward,
              ActivationForwardParams{describe(at, pointwise, x, x.dtype, y),
                                      at.read(residual, y.dtype), at.write(y, y.dtype)});
  });
}

void differentiate_pointwise(Planner& planner, const Pointwise& pointwise, const Buffer& x,
                             const Buffer& grad_y, const Buffer& grad_x, const Buffer& grad_bias,
                             VectorSums& sums, const Buffer& grad_scale) {
  if (!grad_x && !grad_bias && !grad_scale) return;
  const DType x_dtype = first_dtype({x, grad_x, grad_y});
  const int64_t rows =
      activation_partial_rows(grad_y.rows, grad_y.columns, planner.gpu().multiprocessors);
  const Buffer partials = sums.partials_for(grad_bias, rows);
  const Buffer scale_partials = sums.partials_for(grad_scale, rows);
  planner.add("pointwise gradient", [=](Launcher& at) {
    at.launch(launch_activation_backward,
              ActivationBackwardParams{describe(at, pointwise, x, x_dtype, grad_y),
                                       at.read(grad_y, grad_y.dtype), at.write(grad_x, x_dtype),
                                       rows, at.write(partials), at.write(scale_partials)});
  });
}

void sum_rows(Planner& planner, const Buffer& grad_y, const Buffer& sum, VectorSums& sums) {
  if (sum && grad_y.rows <= tuning::kMostRowsInOneStage) return sums.add(grad_y, sum);
  differentiate_pointwise(planner, {}, {}, grad_y, {}, sum, sums);
}

int64_t norm_statistics_width() { return sizeof(RowStatistics) / sizeof(float); }

void normalise(Planner& planner, const NormStep& s) {
  const DType branch = s.y_in_fp8 ? s.fp8_rounded_from
                                  : first_dtype({s.branch, s.y_as_branch, s.stream}),
              stream = s.stream.dtype;
  planner.add("norm", [=](Launcher& at) {
    at.launch(launch_norm_forward,
              NormForwardParams{.rows = s.stream.rows,
                                .width = s.stream.columns,
                                .branch_dtype = branch,
                                .stream_dtype = stream,
                                .stream = at.read(s.stream, stream),
                                .stream_norm = {at.read<RowStatistics>(s.earlier_statistics),
                                                at.vector(s.earlier_weights.weight),
                                                at.vector(s.earlier_weights.bias)},
                                .branch = at.read(s.branch, branch),
                                .branch_bias = at.vector(s.join.bias),
                                .dropout = at.dropout(s.join.dropout),
                                .weight = at.vector(s.weights.weight),
                                .bias = at.vector(s.weights.bias),
                                .eps = static_cast<float>(s.weights.eps),
                                .z = at.write(s.z, stream),
                                .y_as_stream = at.write(s.y_as_stream, stream),
                                .y_as_branch = at.write(s.y_as_branch, branch),
                                .statistics = at.write<RowStatistics>(s.statistics),
                                .may_interleave = s.weights.stands_alone,
                                .kind = s.weights.kind,
                                .weight_offset = static_cast<float>(s.weights.weight_offset),
                                .y_in_fp8 = s.y_in_fp8.write(at)});
  });
}

void differentiate_norm(Planner& planner, const NormGradientStep& s, VectorSums& sums) {
  const DType branch = first_dtype({s.grad_branch, s.y_as_branch, s.grad_y_as_branch, s.grad_y}),
              stream = s.z.dtype;
  const DType grad_y = s.grad_y.dtype == branch ? branch : stream;
  const int64_t rows = norm_partial_rows(s.z.rows, s.z.columns, planner.gpu().multiprocessors);
  const Buffer weight_partials = sums.partials_for(s.grad_weight, rows);
  const Buffer bias_partials = sums.partials_for(s.grad_bias, rows);
  const Buffer branch_bias_partials = sums.partials_for(s.grad_branch_bias, rows);
  planner.add("norm gradient", [=](Launcher& at) {
    at.launch(launch_norm_backward,
              NormBackwardParams{.rows = s.z.rows,
                                 .width = s.z.columns,
                                 .branch_dtype = branch,
                                 .stream_dtype = stream,
                                 .grad_y_dtype = grad_y,
                                 .grad_y = at.read(s.grad_y, grad_y),
                                 .grad_y_as_branch = at.read(s.grad_y_as_branch, branch),
                                 .grad_skip = at.read(s.grad_skip, stream),
                                 .z = at.read(s.z, stream),
                                 .statistics = at.read<RowStatistics>(s.statistics),
                                 .weight = at.vector(s.weights.weight),
                                 .dropout = at.dropout(s.dropout),
                                 .grad_z = at.write(s.grad_z, stream),
                                 .grad_branch = at.write(s.grad_branch, branch),
                                 .y_as_branch = at.write(s.y_as_branch, branch),
                                 .bias = at.vector(s.y_as_branch ? s.weights.bias : Buffer()),
                                 .partial_rows = rows,
                                 .weight_partials = at.write(weight_partials),
                                 .bias_partials = at.write(bias_partials),
                                 .branch_bias_partials = at.write(branch_bias_partials),
                                 .may_interleave = s.weights.stands_alone,
                                 .kind = s.weights.kind,
                                 .weight_offset = static_cast<float>(s.weights.weight_offset)});
  });
}

}  // namespace tileformer::layer
