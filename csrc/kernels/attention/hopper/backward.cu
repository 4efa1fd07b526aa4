// All three gradients in one pass over the scores. A resident block holds a tile of 128 keys, and
// streams the queries past it. Its four warpgroups are:
//
//   two key groups   64 keys each: the scores, their gradient, grad_key and grad_value
//   the query group  takes the scores' gradient through shared memory, and forms grad_query
//   the producer     one warp plans and loads the steps; three help to prepare them
//
// They meet only in rings, so one key group's softmax runs beside the other groups' products.
#include <algorithm>

#include "common/launch.cuh"
#include "kernels/attention/hopper/backward_helpers.cuh"
#include "kernels/attention/hopper/backward_producer.cuh"
#include "kernels/attention/hopper/key_group.cuh"
#include "kernels/attention/hopper/query_group.cuh"

namespace tileformer::hopper {

constexpr int kThreads = (kKeyGroups + 2) * kGroupThreads;

template <class Traits, class T>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward(const __grid_constant__ BackwardLaunch launch) {
  constexpr BackwardShape kShape = Traits::kShape;
  constexpr int kKeyWarps = kKeyGroups * kGroupWarps;
  constexpr int kProducerWarp = kKeyWarps + kGroupWarps;
  auto& shared = shared_storage<BackwardStorage<Traits, T>>();
  if (threadIdx.x == 0) {
    shared.keys.initialise(1, kProducerWarp * kWarpSize);
    shared.steps.initialise(1, kProducerWarp * kWarpSize);
    shared.scores.initialise(kKeyWarps * kWarpSize, kGroupThreads);
    for (Barrier& prepared : shared.prepared) prepared.initialise(kHelperWarps * kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp < kKeyWarps) {
    set_register_count<kShape.key_group_registers, kShape.kRegistersAtLaunch>();
    KeyGroup<Traits, T>(launch, warp).run();
  } else if (warp < kProducerWarp) {
    set_register_count<kShape.query_group_registers, kShape.kRegistersAtLaunch>();
    QueryGradientGroup<Traits, T>(launch).run();
  } else {
    set_register_count<kShape.producer_registers, kShape.kRegistersAtLaunch>();
    if (warp == kProducerWarp) {
      BackwardProducer<Traits, T>(launch).run();
    } else if (launch.needs_helpers()) {
      prepare_steps<Traits, T>(launch, threadIdx.x - (kProducerWarp + 1) * kWarpSize);
    }
  }
}

namespace {

// The side kernels' blocks are numbered [batch, query tile, head], which is memory's order when the
// heads are views of a projection.
struct SideTile {
  int batch, head, first_query;
  int64_t index;  // in [batch, heads, query_tiles]

  __device__ __forceinline__ explicit SideTile(const BackwardLaunch& launch) {
    const unsigned heads = launch.params.forward.heads;
    const int tile = blockIdx.x / heads % launch.query_tiles;
    batch = blockIdx.x / heads / launch.query_tiles;
    head = blockIdx.x % heads;
    first_query = tile * kQueryTile;
    index = (int64_t{batch} * heads + head) * launch.query_tiles + tile;
  }
};

}  // namespace

// Before the main kernel, unless its helpers do this: each query's terms, by a quad; and zeros
// where several blocks will add.
template <class Traits, class T>
__global__ void __launch_bounds__(kQueryTile* kQuadSize)
    attention_backward_terms(const __grid_constant__ BackwardLaunch launch) {
  await_earlier_kernels();
  const AttentionParams& p = launch.params.forward;
  const SideTile tile(launch);
  const Sequence queries(p.queries, tile.batch);
  const int row = threadIdx.x / kQuadSize;
  const int query = tile.first_query + row;
  const SoftmaxStatistics statistics =
      query < queries.length() ? p.statistics[first_score_row(p, tile.batch, tile.head) + query]
                               : TileTerms::absent();
  const float expected_grad = dot_over_quad<Traits::kSize>(
      queries.matrix<T>(launch.params.grad_out, tile.head, p.value_size),
      queries.matrix<T>(p.out, tile.head, p.value_size), query);
  if (threadIdx.x % kQuadSize == 0) {
    launch.terms[tile.index].set(row, QueryTerms::of(statistics, expected_grad, p.dropout.scale));
  }
  if (launch.whole_heads) return;
  constexpr int kFours = kQueryTile * Traits::kSize / 4;
  for (int i = threadIdx.x; i < kFours; i += blockDim.x) {
    launch.partial_sums[tile.index * kFours + i] = {};
  }
}

// After the main kernel, unless its blocks owned whole heads.
template <class Traits, class T>
__global__ void __launch_bounds__(kGroupThreads)
    attention_backward_round(const __grid_constant__ BackwardLaunch launch) {
  await_earlier_kernels();
  const AttentionParams& p = launch.params.forward;
  const SideTile tile(launch);
  GroupResult<Traits::kSize> sums(Unwritten{});
  PartialSums<Traits::kSize>(launch.partial_sums, tile.index).load(sums, 0);
  store_fragments(sums, p.scale,
                  Sequence(p.queries, tile.batch)
                      .matrix<T>(launch.params.grad_query, tile.head, p.head_size)
                      .from(tile.first_query + threadIdx.x / kWarpSize * kWarpRows));
}

namespace {

// How the work is divided, and the scratch that follows from it: counter, terms, partial sums.
struct Plan {
  int64_t key_heads;  // over the batch
  int query_tiles;
  int key_tiles;
  bool whole_heads;
  size_t terms_bytes;
  size_t sums_bytes;

  Plan(const AttentionParams& p, const BackwardSchedule& schedule)
      : key_heads(int64_t{p.batch} * (p.heads / p.heads_per_key_head)),
        query_tiles(ceil_div(p.queries.length, kQueryTile)),
        key_tiles(ceil_div(p.keys.length, kKeyTile)) {
    const size_t tiles_a_head = size_t{1} * p.heads_per_key_head * query_tiles;
    const size_t sums_a_head = tiles_a_head * kQueryTile * built_head_size(p) * sizeof(float);
    const int64_t blocks = std::min<int64_t>(key_heads, schedule.multiprocessors);
    whole_heads = key_tiles == 1 || schedule.repeatable ||
                  whole_heads_are_faster(blocks * sums_a_head, schedule);

    const bool keeps_terms =
        whole_heads && tiles_a_head <= backward_shape(built_head_size(p)).kept_term_tiles;
    terms_bytes = keeps_terms ? 0 : key_heads * tiles_a_head * sizeof(TileTerms);
    sums_bytes = key_tiles == 1 ? 0 : (whole_heads ? blocks : key_heads) * sums_a_head;
  }

  // They are if their sums stay in L2, and they leave few multiprocessors idle in the last round.
  // Splitting them costs about one more key tile a head in its side kernels.
  bool whole_heads_are_faster(size_t resident_bytes, const BackwardSchedule& schedule) const {
    const int multiprocessors = schedule.multiprocessors;
    return resident_bytes <= schedule.cached_bytes &&
           ceil_div(key_heads, multiprocessors) * key_tiles <=
               ceil_div(key_heads * (key_tiles + 1), multiprocessors);
  }
};

}  // namespace

size_t backward_scratch_bytes(const AttentionParams& p, const BackwardSchedule& schedule) {
  const Plan plan(p, schedule);
  return kCounterBytes + plan.terms_bytes + plan.sums_bytes;
}

void launch_backward(const AttentionBackwardParams& params, const BackwardSchedule& schedule,
                     void* scratch, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  const Plan plan(p, schedule);
  char* terms = static_cast<char*>(scratch) + kCounterBytes;
  const int key_heads = p.heads / p.heads_per_key_head;
  // Queries and grad_out in 16 bits, and the partial sums in 32.
  const int64_t bytes_a_head = int64_t{p.heads_per_key_head} * p.queries.length * p.head_size * 8;
  const WorkOrder order = order_work(p, plan.key_heads, plan.whole_heads ? 1 : plan.key_tiles,
                                     scratch, bytes_a_head, stream);
  const unsigned side_blocks = grid_size(int64_t{p.batch} * p.heads * plan.query_tiles);

  with_traits<BackwardTraits>(p, [&]<class Traits, class T>(Traits, T) {
    using QueryTile = typename Traits::QueryTile;
    using KeyTile = typename Traits::KeyTile;
    const BackwardLaunch launch{
        head_map<QueryTile>(p, p.query, p.queries, p.heads, p.head_size),
        head_map<KeyTile>(p, p.key, p.keys, key_heads, p.head_size),
        head_map<KeyTile>(p, p.value, p.keys, key_heads, p.value_size),
        head_map<QueryTile>(p, params.grad_out, p.queries, p.heads, p.value_size),
        head_map<QueryTile>(p, p.out, p.queries, p.heads, p.value_size),
        params,
        order,
        plan.whole_heads,
        plan.query_tiles,
        plan.terms_bytes > 0 ? reinterpret_cast<TileTerms*>(terms) : nullptr,
        reinterpret_cast<float4*>(terms + plan.terms_bytes)};
    if (launch.terms != nullptr) {
      launch_kernel("attention_backward_terms", attention_backward_terms<Traits, T>,
                    {side_blocks, kQueryTile * kQuadSize}, stream, launch);
    }
    launch_kernel("attention_backward", attention_backward<Traits, T>,
                  {order.blocks, kThreads, sizeof(BackwardStorage<Traits, T>)}, stream, launch);
    if (plan.whole_heads) return;
    launch_kernel("attention_backward_round", attention_backward_round<Traits, T>,
                  {side_blocks, kGroupThreads}, stream, launch);
  });
}

}  // namespace tileformer::hopper
