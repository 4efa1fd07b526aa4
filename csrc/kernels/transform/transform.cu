// A thread moves one run of features: 16 bytes where the layout allows, otherwise one element.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/transform/transform.h"

namespace tileformer {

template <class T, int kLength>
struct alignas(sizeof(T) * kLength) Run {
  T elements[kLength];
};

namespace {

constexpr int kThreads = 256;
constexpr int kRunsPerThread = 2;

// Calls `write(at, read(at))` for this thread's runs, with all the reads in flight together.
template <class Index, class Read, class Write>
__device__ __forceinline__ void move_runs(const HeadLayout& layout, Read read, Write write) {
  const Index first = Index{blockIdx.x} * kThreads * kRunsPerThread + threadIdx.x;
  HeadCoordinates at[kRunsPerThread];
  decltype(read(at[0])) runs[kRunsPerThread];
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    at[i] = layout.coordinates<Index>(first + i * kThreads);
    if (at[i].batch < layout.batch) runs[i] = read(at[i]);
  }
#pragma unroll
  for (int i = 0; i < kRunsPerThread; ++i) {
    if (at[i].batch < layout.batch) write(at[i], runs[i]);
  }
}

}  // namespace

template <class T, int kLength, class Index>
__global__ void __launch_bounds__(kThreads)
    transform_0213(const HeadLayout layout, const Run<T, kLength>* by_token,
                   const Run<T, kLength>* bias, Run<T, kLength>* by_head) {
  await_earlier_kernels();
  move_runs<Index>(
      layout, [&](const HeadCoordinates& at) { return by_token[layout.offset_by_token(at)]; },
      [&](const HeadCoordinates& at, Run<T, kLength> run) {
        if (bias != nullptr) {
          const Run<T, kLength> addend = bias[layout.column(at)];
#pragma unroll
          for (int i = 0; i < kLength; ++i) run.elements[i] += addend.elements[i];
        }
        by_head[layout.offset_by_head(at)] = run;
      });
}

template <class Element, class Index>
__global__ void __launch_bounds__(kThreads)
    transform4d_0213(const HeadLayout layout, const Element* by_head, Element* by_token) {
  await_earlier_kernels();
  move_runs<Index>(
      layout, [&](const HeadCoordinates& at) { return by_head[layout.offset_by_head(at)]; },
      [&](const HeadCoordinates& at, Element run) { by_token[layout.offset_by_token(at)] = run; });
}

namespace {

// Calls `launch(run, index, layout, blocks)`: the types to work in, and the layout in runs.
template <class Launch>
void with_runs(const TransformParams& p, Launch launch) {
  if (p.layout.size() == 0) return;
  const int widest = kVectorBytes / size_of(p.dtype);
  const bool wide =
      p.layout.divides_into_runs_of(widest) && vector_aligned(p.source, p.target, p.bias);
  const HeadLayout layout = p.layout.in_runs_of(wide ? widest : 1);
  const unsigned blocks = grid_size(ceil_div(layout.size(), kThreads * kRunsPerThread));
  with_type(p.dtype, [&](auto element) {
    with_flag(wide, [&](auto is_wide) {
      const Run<decltype(element), is_wide() ? kVectorBytes / sizeof(element) : 1> run{};
      layout.size() <= INT32_MAX ? launch(run, uint32_t{}, layout, blocks)
                                 : launch(run, uint64_t{}, layout, blocks);
    });
  });
}

}  // namespace

void launch_transform_0213(const TransformParams& p, cudaStream_t stream) {
  with_runs(p, [&]<class T, int kLength, class Index>(Run<T, kLength> run, Index,
                                                      const HeadLayout& layout, unsigned blocks) {
    using Element = decltype(run);
    launch_kernel("transform_0213", transform_0213<T, kLength, Index>, {blocks, kThreads}, stream,
                  layout, static_cast<const Element*>(p.source),
                  static_cast<const Element*>(p.bias), static_cast<Element*>(p.target));
  });
}

void launch_transform4d_0213(const TransformParams& p, cudaStream_t stream) {
  with_runs(p, [&](auto run, auto index, const HeadLayout& layout, unsigned blocks) {
    using Element = decltype(run);
    launch_kernel("transform4d_0213", transform4d_0213<Element, decltype(index)>,
                  {blocks, kThreads}, stream, layout, static_cast<const Element*>(p.source),
                  static_cast<Element*>(p.target));
  });
}

}  // namespace tileformer
