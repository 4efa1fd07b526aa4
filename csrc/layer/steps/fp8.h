// Operands in FP8, and the steps that make them.
#pragma once

#include "layer/steps/rows.h"

namespace tileformer::layer {

// What a projection reads, or its gradient: in its 16 or 32 bits, in FP8, or both.
struct Operand {
  Buffer plain;
  Fp8Buffer fp8;

  Operand(const Buffer& plain = {}, const Fp8Buffer& fp8 = {}) : plain(plain), fp8(fp8) {}

  explicit operator bool() const { return plain || fp8; }
  int64_t rows() const { return plain ? plain.rows : fp8.rows(); }
  int64_t columns() const { return plain ? plain.columns : fp8.columns; }
};

// Quantisations with a scale for each row, which share launches.
class Quantisations {
 public:
  explicit Quantisations(Planner& planner) : planner_(planner) {}

  // `sources`, one above the other: into `target`, or else a temporary.
  Fp8Buffer joined(std::span<const Buffer> sources, Fp8Buffer target = {});
  Fp8Buffer of(const Buffer& source, const Fp8Buffer& target = {}) {
    return joined({&source, 1}, target);
  }

  // The one scale that serves all of that matrix's rows.
  void find_common_scale(const Fp8Buffer& matrix, const Buffer& exponent);

  void finish();

 private:
  struct Job {
    Buffer source;
    Fp8Buffer target;
    int64_t first_row;
  };

  Planner& planner_;
  std::vector<Job> jobs_;
  std::vector<std::pair<Fp8Buffer, Buffer>> common_scales_;
};

// With its FP8 form: by a launch of its own into `target` or a temporary, unless it has one.
Operand with_fp8(Planner& planner, Operand operand, const Fp8Buffer& target = {});

// With scales by groups. The same pass sums the rows, if `sum` is present.
Fp8Buffer quantise_gradient(Planner& planner, const Buffer& gradient, const Buffer& sum,
                            VectorSums& sums);

// Transposed copies in FP8, which share launches. They count as words.
class Transpositions {
 public:
  explicit Transpositions(Planner& planner) : planner_(planner) {}

  // One object takes only one of these two kinds.
  Buffer of_values(const Fp8Buffer& matrix);
  Buffer quantised(std::span<const Buffer> sources, const Buffer& exponent);

  void finish();

 private:
  struct Job {
    Buffer source;
    int64_t columns;
    Buffer exponent;
    Buffer target;
  };

  Buffer room_for(int64_t rows, int64_t columns);

  Planner& planner_;
  std::vector<Job> jobs_;
};

// Weights' gradients. A block's wait for one launch, since each alone has too few tiles to fill a
// GPU.
class Fp8WeightGradients {
 public:
  explicit Fp8WeightGradients(Planner& planner) : planner_(planner) {}

  // result = left^T @ right. At least one of them has a scale for each row.
  void add(const Fp8Buffer& left, const Fp8Buffer& right, const Buffer& result);

  void finish();

 private:
  struct Job {
    Fp8Buffer wide;
    Fp8Buffer narrow;
    Buffer result;
    bool is_transposed;
    Buffer transposed_narrow;
  };

  Planner& planner_;
  std::vector<Job> jobs_;
};

}  // namespace tileformer::layer
