// See projection.h and projection_tile.h. A block fills its stages while the kernel before it is
// still ending, so that memory stays busy across the boundary.
#include "common/dispatch.cuh"
#include "common/launch.cuh"
#include "kernels/decode/projection_epilogue.cuh"
#include "kernels/decode/staged_tokens.cuh"
#include "kernels/decode/weight_stream.cuh"

namespace tileformer::decode {

constexpr char kProjectionName[] = "project_few_tokens";

// Two 16-bit blocks fit the registers, so that the next kernel's can start beside this one's.
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 2 ? 2 : 1;

template <class T, bool kTransposed, class Epilogue>
__global__ void __launch_bounds__(kMostProjectionWarps* kWarpSize, kResidentBlocks<T>)
    project_few_tokens(const __grid_constant__ ProjectionParams params,
                       const __grid_constant__ ProjectionBlocks blocks) {
  extern __shared__ __align__(128) char shared[];
  const ProjectionTile& tile = params.tile;
  const TileWork work(params, blocks);
  const int group = blocks.group_warps.quotient(work.warp),
            member = blocks.group_warps.remainder(work.warp);
  const bool is_partner = params.gated && 2 * group >= tile.groups;
  const int in_tile = group * kGroupOutputs - (is_partner ? tile.outputs : 0);
  const int steps = ceil_div(params.inputs * int{sizeof(T)}, kStepBytes);
  const StagedTokens<T> staged(params, blocks, work, shared);
  Epilogue epilogue(params, blocks, work, shared);
  WeightStream<T, kTransposed> weights(params, params.parts[work.part + is_partner],
                                       work.first_output + in_tile,
                                       min(work.outputs - in_tile, kGroupOutputs), member,
                                       shared + work.warp * tile.stages * kStageBytes);
  epilogue.begin();

  // Fill the stages. Weights that may be unsettled wait, and then let the tokens go first.
  if (!params.weights_are_settled) {
    if constexpr (!kTransposed) weights.ask_l2();
    await_earlier_kernels();
    staged.start_copies(0);
  }
  staged.start_copying_vectors();
  cute::cp_async_fence();
  int next_step = member;
  const auto start_next = [&](int stage) {
    if (next_step < steps) weights.start_copies(stage);
    cute::cp_async_fence();
    next_step += tile.group_warps;
  };
#pragma unroll 1
  for (int stage = 0; stage < tile.stages; ++stage) start_next(stage);

  await_earlier_kernels();
  if (params.weights_are_settled) staged.start_copies(0);
  const auto admit_at_the_end = [&] {
    if (params.admits_next && next_step >= steps) admit_next_kernel();
  };
  admit_at_the_end();
  epilogue.fetch();
  if (params.weights_are_settled) {
    staged.await_copies();
  } else {
    weights.await_oldest();
    __syncthreads();
  }
  if (params.norm.kind != NormKind::kNone) staged.normalise();

  // Multiply, a panel of the tokens at a time.
  GroupSums sums = {};
  int stage = 0;
#pragma unroll 1
  for (int first = 0;;) {
    const int panel = min(tile.panel_steps, steps - first);
#pragma unroll 1
    for (int step = member; step < panel; step += tile.group_warps) {
      weights.await_oldest();
      weights.multiply(sums, stage, staged.step(step), tile.token_pitch(), work.tokens);
      start_next(stage);
      admit_at_the_end();
      stage = stage + 1 < tile.stages ? stage + 1 : 0;
    }
    __syncthreads();
    if ((first += panel) == steps) break;
    staged.start_copies(first);
    staged.await_copies();
  }

  // The sums take the stages' place.
  float* const own = epilogue.row(member, 2 * lane_place()) + group * kGroupOutputs + lane_quad();
#pragma unroll
  for (int i = 0; i < 2 * kTokenAtoms; ++i) {
    const int token = i / 2 * kAtomTokens + i % 2;
    if (token + 2 * lane_place() >= work.tokens) break;
    own[token * tile.sum_pitch()] = sums[i / 2][0][i % 2];
    own[token * tile.sum_pitch() + 8] = sums[i / 2][1][i % 2];
  }
  epilogue.template finish<T>();
}

namespace {

// Left to itself, CUDA sets aside only what this kernel's blocks need, and none for the next one's.
void allow_all_shared_memory(const void* kernel) {
  thread_local std::set<std::pair<const void*, int>> done;
  if (done.contains({kernel, current_device()})) return;
  allow_shared_bytes(
      kProjectionName, kernel,
      device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             kProjectionName);
  done.insert({kernel, current_device()});
}

ProjectionBlocks blocks_of(const ProjectionParams& params) {
  const ProjectionTile& tile = params.tile;
  ProjectionBlocks blocks{.input_share = 1.f / params.inputs,
                          .cluster = Divisor(tile.cluster()),
                          .token_tiles = Divisor(ceil_div(params.tokens, tile.tokens)),
                          .group_warps = Divisor(tile.group_warps),
                          .token_warps = Divisor(std::max(tile.warps() / tile.tokens, 1)),
                          .panel_chunks = Divisor(tile.panel_steps * kStepBytes / kVectorBytes),
                          .output_quads = Divisor(tile.outputs / 4),
                          .new_tokens = Divisor(params.new_tokens),
                          .table_rows = Divisor(static_cast<int>(params.tables.rows))};
  for (int part = 0, columns = 0; part < kHeadKinds; columns += params.parts[part++].outputs) {
    blocks.first_clusters[part] = blocks.clusters, blocks.first_columns[part] = columns;
    if (part == 0 || !params.gated)
      blocks.clusters += ceil_div(params.parts[part].outputs, tile.outputs * tile.cluster());
  }
  return blocks;
}

}  // namespace

bool projection_has_clusters() {
  return waits_by_itself(kProjectionName, reinterpret_cast<const void*>(
                                              project_few_tokens<float, false, HeadEpilogue>));
}

void launch_projection(const ProjectionParams& params, cudaStream_t stream) {
  const ProjectionTile& tile = params.tile;
  const ProjectionBlocks blocks = blocks_of(params);
  const LaunchShape shape{
      grid_size(int64_t{blocks.clusters} * blocks.token_tiles.value() * tile.cluster()),
      static_cast<unsigned>(tile.warps() * kWarpSize), tile.shared_bytes(),
      static_cast<unsigned>(tile.cluster())};
  with_type(params.dtype, [&]<class T>(T) {
    with_flag(params.transposed, [&](auto transposed) {
      const auto kernel = tile.head_tiles > 0 ? project_few_tokens<T, transposed, HeadEpilogue>
                                              : project_few_tokens<T, transposed, RowEpilogue>;
      allow_all_shared_memory(reinterpret_cast<const void*>(kernel));
      launch_kernel(kProjectionName, kernel, shape, stream, params, blocks);
    });
  });
}

}  // namespace tileformer::decode
