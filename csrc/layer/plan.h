// A plan: the kernels of one pass in order, and where in memory each of their buffers lies. It
// holds no address, so one plan serves every call with the same sizes.
#pragma once

#include <cublasLt.h>

#include <bitset>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/launch.h"

namespace tileformer::layer {

constexpr int kMostBuffers = 1024;
constexpr int kBufferAlignment = 256;  // which cuBLASLt asks of its workspace
constexpr int kSitesOfASeed = Dropout::kPurposes / Dropout::kMostDraws;
constexpr int kDropoutSites = 128;

// A contiguous matrix, which may be absent. What is not numbers counts as float32 words.
struct Buffer {
  int id = -1;
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kFloat32;
  int64_t offset = 0;  // in bytes, for a part of a buffer

  explicit operator bool() const { return id >= 0; }
  int64_t size() const { return rows * columns; }
  int64_t bytes() const { return size() * size_of(dtype); }

  Buffer from_element(int64_t first) const {
    return {id, rows, columns, dtype, offset + first * size_of(dtype)};
  }

  Buffer part(int64_t first_row, int64_t count) const {
    return {id, count, columns, dtype, offset + first_row * columns * size_of(dtype)};
  }
};

// Dropout at one site. It is off without a seed.
struct Drop {
  Dropout bits;
  Buffer seed;
  int site = 0;  // among all of the call's seeds

  explicit operator bool() const { return static_cast<bool>(seed); }
};

// What is taken from the allocator, or from the caller, as a whole.
struct Allocation {
  enum class Kind : uint8_t {
    kGiven,    // the caller's
    kSpent,    // the caller's, who has no more use for it, so what has been read may be overwritten
    kResult,   // allocated for the caller
    kScratch,  // allocated, and freed again
  };

  Kind kind;
  int tag;  // by which the caller knows it
  int64_t bytes;
  DType dtype = DType::kFloat32;  // of a result that is one buffer
  int first_step = 0;             // it is needed from here
  int last_step = 0;              // to here, if it is scratch
};

struct Place {
  const char* name;
  int64_t bytes;
  int allocation = -1;  // a temporary gets one last of all
  int64_t offset = 0;
  int first_step = -1;  // of those that use it
  int last_step = -1;
};

struct Accesses {
  std::bitset<kMostBuffers> reads;
  std::bitset<kMostBuffers> writes;
  std::bitset<kDropoutSites> dropout_sites;
};

struct Queue {
  cudaStream_t stream = nullptr;
  cublasLtHandle_t blas = nullptr;
};

// A step gets its pointers from this, and launches through it. While the plan is made, the step
// runs once on a launcher that only takes notes. So a step cannot touch what it has not declared,
// or hand a kernel a buffer of another type than it says.
class Launcher {
 public:
  explicit Launcher(Accesses& notes) : notes_(&notes) {}
  Launcher(std::span<char* const> buffers, const Queue& queue) : buffers_(buffers), queue_(queue) {}

  // These give null for an absent buffer.
  void* read(const Buffer& buffer, DType dtype) { return find(buffer, dtype, &Accesses::reads); }
  void* write(const Buffer& buffer, DType dtype) { return find(buffer, dtype, &Accesses::writes); }
  void* update(const Buffer& buffer, DType dtype) {
    return read(buffer, dtype), write(buffer, dtype);
  }

  // For float32, and for words that hold a T.
  template <class T = float>
  T* read(const Buffer& buffer) {
    return static_cast<T*>(read(buffer, DType::kFloat32));
  }

  template <class T = float>
  T* write(const Buffer& buffer) {
    return static_cast<T*>(write(buffer, DType::kFloat32));
  }

  AnyVector vector(const Buffer& buffer) { return {read(buffer, buffer.dtype), buffer.dtype}; }

  Dropout dropout(const Drop& drop) {
    if (!drop) return {};
    if (notes_ != nullptr) notes_->dropout_sites.set(static_cast<size_t>(drop.site));
    Dropout dropout = drop.bits;
    dropout.seed = read<uint64_t>(drop.seed);
    return dropout;
  }

  cublasLtHandle_t blas() const { return queue_.blas; }

  template <class Launch, class... Arguments>
  void launch(Launch launch, const Arguments&... arguments) const {
    if (notes_ == nullptr) launch(arguments..., queue_.stream);
  }

 private:
  void* find(const Buffer& buffer, DType dtype, std::bitset<kMostBuffers> Accesses::*access) {
    if (!buffer) return nullptr;
    if (notes_ == nullptr) return buffers_[buffer.id] + buffer.offset;
    require(buffer.dtype == dtype, "a tensor has another dtype than its kernel takes");
    (notes_->*access).set(buffer.id);
    return nullptr;
  }

  Accesses* notes_ = nullptr;
  std::span<char* const> buffers_;
  Queue queue_;
};

struct Step {
  const char* name;
  std::function<void(Launcher&)> run;
  Accesses accesses;
};

struct Plan {
  std::vector<Step> steps;
  std::vector<Place> places;  // by a buffer's id
  std::vector<Allocation> allocations;
  // Every allocation is made before the first step, and the temporaries share one. Only such a plan
  // can be replayed.
  bool pooled = false;
  // A number that no other plan has had. The plan's graphs go when this does.
  std::shared_ptr<const uint64_t> serial;
};

}  // namespace tileformer::layer
