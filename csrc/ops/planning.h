// What joins PyTorch to plans: the GPU's facts, the stream, and memory.
#pragma once

#include <c10/util/SmallVector.h>

#include "layer/planner.h"
#include "layer/run.h"
#include "ops/tensors.h"

namespace tileformer {

// Of the current device, with PyTorch's switches as they are now.
layer::Gpu current_gpu();
layer::Queue current_queue();

// Takes a plan's scratch from PyTorch's allocator, and frees what is left of it at the end.
class TorchMemory : public layer::Memory {
 public:
  void* acquire(int index, const layer::Allocation& allocation) final;
  void release_scratch(int index) final { scratch_[index].clear(); }

 private:
  // For an allocation that is given, or is a result.
  virtual void* acquire_tensor(const layer::Allocation& allocation) = 0;

  c10::SmallVector<c10::DataPtr, 0> scratch_;
};

// A single op's kernels, which are planned and run at once.
class Launches : TorchMemory {
 public:
  Launches() : planner_(current_gpu()) {}

  layer::Planner& planner() { return planner_; }

  // A dense tensor of numbers, with its last axis as the columns. It lives until the run has ended.
  layer::Buffer matrix(const Tensor& tensor);

  // One that a kernel reads by strides or types of its own, of which `dtype` is the tensor's.
  layer::Buffer raw(const Tensor& tensor, ScalarType dtype, DType as = DType::kFloat32);

  layer::Drop dropout(int site, double rate, const MaybeTensor& seed);

  void run() { layer::run(std::move(planner_).finish(), *this, current_queue()); }

 private:
  layer::Buffer given(const Tensor& tensor, void* data, int64_t rows, int64_t columns, DType dtype);
  void* acquire_tensor(const layer::Allocation& allocation) override {
    return given_[allocation.tag].second;
  }

  layer::Planner planner_;
  c10::SmallVector<std::pair<Tensor, void*>, 16> given_;
};

}  // namespace tileformer
