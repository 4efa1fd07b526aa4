#include "layer/run.h"

#include <vector>

#include "layer/replay.h"

namespace tileformer::layer {
namespace {

class Run {
 public:
  Run(const Plan& plan, Memory& memory)
      : plan_(plan), memory_(memory), bases_(plan.allocations.size()) {
    acquire_for(0);
  }

  std::span<char* const> allocations() const { return bases_; }

  void launch(const Queue& queue) {
    buffers_.resize(plan_.places.size());
    Launcher launcher(buffers_, queue);
    locate_buffers();
    for (int step = 0; step < static_cast<int>(plan_.steps.size()); ++step) {
      if (!plan_.pooled && step > 0) advance_to(step);
      plan_.steps[step].run(launcher);
    }
  }

 private:
  void acquire_for(int step) {
    for (int index = 0; index < static_cast<int>(plan_.allocations.size()); ++index) {
      const Allocation& allocation = plan_.allocations[index];
      if (allocation.first_step != step) continue;
      bases_.at(index) = static_cast<char*>(memory_.acquire(index, allocation));
    }
  }

  void advance_to(int step) {
    for (int index = 0; index < static_cast<int>(plan_.allocations.size()); ++index) {
      const Allocation& allocation = plan_.allocations[index];
      const bool is_over =
          allocation.kind == Allocation::Kind::kScratch && allocation.last_step == step - 1;
      if (is_over) memory_.release_scratch(index);
    }
    acquire_for(step);
    locate_buffers();
  }

  void locate_buffers() {
    for (size_t id = 0; id < plan_.places.size(); ++id) {
      const Place& place = plan_.places[id];
      if (place.allocation >= 0) buffers_.at(id) = bases_.at(place.allocation) + place.offset;
    }
  }

  const Plan& plan_;
  Memory& memory_;
  std::vector<char*> bases_;
  std::vector<char*> buffers_;
};

}  // namespace

void run(const Plan& plan, Memory& memory, const Queue& queue) { Run(plan, memory).launch(queue); }

void run_or_replay(const Plan& plan, Memory& memory, const Queue& queue) {
  Run run(plan, memory);
  const auto launch = [&](cudaStream_t stream) { run.launch({stream, queue.blas}); };
  if (plan.pooled && replay(plan.serial, run.allocations(), launch, queue.stream)) return;
  launch(queue.stream);
}

}  // namespace tileformer::layer
