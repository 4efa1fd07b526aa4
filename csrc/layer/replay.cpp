#include "layer/replay.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/hash.h"
#include "common/launch.h"
#include "tuning/host.h"

namespace tileformer::layer {
namespace {

using Serial = std::shared_ptr<const uint64_t>;
using Graph = std::shared_ptr<CUgraphExec_st>;

std::atomic<CaptureGuard>& capture_guard() {
  static std::atomic<CaptureGuard> guard{[](const std::function<void()>& capture) { capture(); }};
  return guard;
}

// Lets this thread make and destroy graphs while another one is capturing.
class RelaxedCalls {
 public:
  RelaxedCalls() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCalls() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCalls(const RelaxedCalls&) = delete;
  RelaxedCalls& operator=(const RelaxedCalls&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Null if CUDA refuses any part of it. The plain launches that follow report a lasting cause.
Graph capture(const std::function<void(cudaStream_t)>& launch) {
  const RelaxedCalls relaxed;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  bool is_whole = false;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess) {
    capture_guard().load()([&] {
      if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) != cudaSuccess) return;
      try {
        launch(stream);
        is_whole = true;
      } catch (const std::runtime_error&) {
        is_whole = false;
      }
      is_whole &= cudaStreamEndCapture(stream, &graph) == cudaSuccess;
    });
    cudaStreamDestroy(stream);
  }
  is_whole = is_whole && cudaGraphInstantiateWithFlags(&executable, graph, 0) == cudaSuccess;
  if (graph != nullptr) cudaGraphDestroy(graph);
  if (is_whole) {
    return {executable, [](cudaGraphExec_t ended) {
              const RelaxedCalls relaxed;
              cudaGraphExecDestroy(ended);  // which waits by itself for a launch that is under way
            }};
  }
  cudaGetLastError();
  return {};
}

class Graphs {
 public:
  struct Verdict {
    Graph graph;
    bool is_worth_capturing = false;
  };

  Verdict find(uint64_t hash, const Serial& plan, std::span<char* const> addresses) {
    const std::lock_guard lock(mutex_);
    ++clock_;
    if (const auto known = graphs_.find(hash); known != graphs_.end()) {
      Entry& entry = known->second;
      if (entry.plan.lock() != plan || !std::ranges::equal(entry.addresses, addresses)) return {};
      entry.last_use = clock_;
      return {entry.graph};
    }
    Sighting& sighting = sightings_.at(hash % sightings_.size());
    if (sighting.hash != hash) sighting = {hash, 0};
    if (sighting.runs++ < tuning::kRunsBeforeCapture) return {};
    sighting.runs = 0;
    return {nullptr, make_room()};
  }

  void add(uint64_t hash, const Serial& plan, std::span<char* const> addresses, Graph graph) {
    const std::lock_guard lock(mutex_);
    graphs_.try_emplace(
        hash, Entry{plan, {addresses.begin(), addresses.end()}, std::move(graph), clock_});
  }

 private:
  struct Sighting {
    uint64_t hash;
    int runs;
  };

  struct Entry {
    std::weak_ptr<const uint64_t> plan;
    std::vector<char*> addresses;
    Graph graph;  // null if the capture failed, so that it is not tried again
    uint64_t last_use;
  };

  // A cycle of more graphs than fit would capture each and replay none. So only idle ones go.
  bool make_room() {
    std::erase_if(graphs_, [&](const auto& known) {
      return known.second.plan.expired() || clock_ - known.second.last_use > tuning::kIdleRuns;
    });
    return graphs_.size() < tuning::kCachedGraphs;
  }

  std::mutex mutex_;
  uint64_t clock_ = 0;  // counts runs
  std::array<Sighting, 4 * tuning::kCachedGraphs> sightings_{};
  std::unordered_map<uint64_t, Entry> graphs_;
};

// Never destroyed, since CUDA may have shut down by then.
Graphs& graphs() {
  static auto* const graphs = new Graphs;
  return *graphs;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream, &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

bool replay(const std::shared_ptr<const uint64_t>& plan, std::span<char* const> addresses,
            const std::function<void(cudaStream_t)>& launch, cudaStream_t stream) {
  if (is_capturing(stream)) return false;  // the caller's own graph takes the launches
  // A graph runs in the context that captured it, whichever stream it is launched on.
  if (is_in_green_context(stream) || is_in_green_context(nullptr)) return false;
  uint64_t hash = mixed(0, *plan);
  for (const char* address : addresses) hash = mixed(hash, reinterpret_cast<uintptr_t>(address));
  auto [graph, is_worth_capturing] = graphs().find(hash, plan, addresses);
  if (is_worth_capturing) {
    graph = capture(launch);
    graphs().add(hash, plan, addresses, graph);
  }
  if (graph) check_cuda(cudaGraphLaunch(graph.get(), stream), "cudaGraphLaunch");
  return graph != nullptr;
}

void set_capture_guard(CaptureGuard guard) { capture_guard() = guard; }

}  // namespace tileformer::layer
