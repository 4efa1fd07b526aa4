// The steps that go once over the rows of a matrix: casts, norms and elementwise passes.
#pragma once

#include <algorithm>
#include <utility>

#include "common/activation.h"
#include "common/branch_scales.h"
#include "common/norm_kind.h"
#include "layer/steps/fp8_buffer.h"

namespace tileformer::layer {

// Calls `add` with as many of the jobs at a time as one launch takes.
template <class Jobs, class Add>
void in_launches_of(size_t most, const Jobs& jobs, Add add) {
  for (auto first = jobs.begin(); first != jobs.end();) {
    const auto end = first + std::min<ptrdiff_t>(static_cast<ptrdiff_t>(most), jobs.end() - first);
    add(Jobs(std::exchange(first, end), end));
  }
}

// Conversions to one dtype, which share launches.
class Casts {
 public:
  Casts(Planner& planner, DType dtype) : planner_(planner), dtype_(dtype) {}

  // `sources`, one above the other: into `target`, or else a temporary, unless they need no work.
  // An absent one that has a shape stands for zeros.
  Buffer joined(std::span<const Buffer> sources, Buffer target = {});
  Buffer of(const Buffer& source, const Buffer& target = {}) {
    return joined({&source, source ? 1U : 0U}, target);
  }

  Buffer transposed(const Buffer& source, Buffer target = {});

  void finish();

 private:
  struct Job {
    Buffer source;
    Buffer target;
    bool transposes = false;
  };

  Planner& planner_;
  DType dtype_;
  std::vector<Job> jobs_;
};

// One conversion in a launch of its own, unless it needs no work.
Buffer cast_now(Planner& planner, const Buffer& source, DType dtype, const Buffer& target = {});

// The gradients of biases and norms. Steps leave partial sums, which are added up together.
class VectorSums {
 public:
  explicit VectorSums(Planner& planner) : planner_(planner) {}

  // [rows, the gradient's size], for a step to fill; absent if the gradient is.
  Buffer partials_for(const Buffer& gradient, int64_t rows);

  // For rows that are there already.
  void add(const Buffer& rows, const Buffer& gradient) { jobs_.emplace_back(rows, gradient); }

  void finish();

 private:
  Planner& planner_;
  std::vector<std::pair<Buffer, Buffer>> jobs_;
};

// dropout(activation(x + bias)); or without an activation, drop_path(scale * dropout(x + bias)).
struct Pointwise {
  Buffer bias;
  Activation activation = Activation::kIdentity;
  Drop dropout;
  // Norms and float32 GEMMs have not the rest: see BranchScales.
  Buffer scale;
  Drop drop_path;
  int64_t rows_in_a_run = 1;
  int64_t sequences = 1;

  BranchScales scales(Launcher& at) const {
    return {at.vector(scale), at.dropout(drop_path), rows_in_a_run, sequences};
  }
};

// y = residual + that. `y` may be x itself.
void apply_pointwise(Planner& planner, const Pointwise& pointwise, const Buffer& x,
                     const Buffer& residual, const Buffer& y);

// Fills those of the gradients that are present. `grad_x` may be grad_y itself. The identity needs
// x only for the scale's.
void differentiate_pointwise(Planner& planner, const Pointwise& pointwise, const Buffer& x,
                             const Buffer& grad_y, const Buffer& grad_x, const Buffer& grad_bias,
                             VectorSums& sums, const Buffer& grad_scale = {});

// `sum` may be absent. `grad_y` must stay as it is until the sums are finished.
void sum_rows(Planner& planner, const Buffer& grad_y, const Buffer& sum, VectorSums& sums);

struct NormWeights {
  Buffer weight;
  Buffer bias;
  double eps = 0;
  // It never has a join. Others must round alike with dropout and without, to be run again.
  bool stands_alone = false;
  NormKind kind = NormKind::kLayer;
  double weight_offset = 0;
};

// With room for the gradients that are wanted.
struct NormOperands {
  NormWeights weights;
  Buffer grad_weight;
  Buffer grad_bias;
};

// Words in a row's statistics.
int64_t norm_statistics_width();

// y = norm(z), where z = stream + dropout(branch + join.bias), or the stream without a branch.
struct NormStep {
  NormWeights weights;
  Buffer stream;
  Buffer branch;
  Pointwise join;
  // With these, `stream` is the input of an earlier norm, and stands for its output.
  NormWeights earlier_weights;
  Buffer earlier_statistics;
  // The results, of which any may be absent.
  Buffer z;
  Buffer y_as_stream;
  Buffer y_as_branch;
  Buffer statistics;
  Fp8Buffer y_in_fp8;                         // by row, where norm_can_write_fp8
  DType fp8_rounded_from = DType::kBFloat16;  // the branch's
};

void normalise(Planner& planner, const NormStep& step);

struct NormGradientStep {
  NormWeights weights;
  Buffer z;
  Buffer statistics;
  Drop dropout;
  Buffer grad_y;
  Buffer grad_y_as_branch;  // a second term, of the narrower type
  Buffer grad_skip;         // what reaches z around the norm
  // The results, of which any may be absent.
  Buffer grad_z;
  Buffer grad_branch;
  Buffer grad_branch_bias;
  Buffer grad_weight;
  Buffer grad_bias;
  Buffer y_as_branch;  // no gradient, but the forward's output again
};

void differentiate_norm(Planner& planner, const NormGradientStep& step, VectorSums& sums);

}  // namespace tileformer::layer
