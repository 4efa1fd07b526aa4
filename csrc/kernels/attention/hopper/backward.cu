// All three gradients in one pass over the scores. A resident block holds a tile of keys, and
// streams the queries past it. Its four warpgroups are:
//
//   two key groups   the scores, their gradient, grad_key and grad_value
//   the query group  takes the scores' gradient through shared memory, and forms grad_query
//   the producer     one warp plans and loads the steps; three help to prepare them
//
// One key group's softmax runs beside the other groups' products.
#include <algorithm>

#include "common/launch.cuh"
#include "kernels/attention/hopper/backward_helpers.cuh"
#include "kernels/attention/hopper/backward_producer.cuh"
#include "kernels/attention/hopper/key_group.cuh"
#include "kernels/attention/hopper/query_group.cuh"
#include "kernels/attention/hopper/wide_groups.cuh"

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
    shared.scores.initialise(Traits::kKeyTile / kWarpRows * kWarpSize, kGroupThreads);
    for (Barrier& has_probs : shared.has_probs) has_probs.initialise(kGroupThreads);
    for (Barrier& prepared : shared.prepared) prepared.initialise(kHelperWarps * kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp < kKeyWarps) {
    set_register_count<kShape.key_group_registers, kShape.kRegistersAtLaunch>();
    if constexpr (!Traits::kIsWide) {
      KeyGroup<Traits, T>(launch, warp).run();
    } else if (warp < kGroupWarps) {
      WideGroup<Traits, T, true>(launch, warp).run();
    } else {
      WideGroup<Traits, T, false>(launch, warp).run();
    }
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
// heads are views of a projection. They run backwards: the main kernel starts on what the first has
// left in L2, and the second on what the main one has.
struct SideTile {
  int batch, head, first_query;
  int64_t index;  // among all

  __device__ __forceinline__ explicit SideTile(const BackwardLaunch& launch) {
    const unsigned heads = launch.params.forward.heads;
    const unsigned block = gridDim.x - 1 - blockIdx.x;
    const int tile = block / heads % launch.query_tiles;
    batch = block / heads / launch.query_tiles;
    head = block % heads;
    first_query = tile * kQueryTile;
    index = launch.first_tile(batch, head) + tile;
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
  if (tile.first_query >= queries.length()) return;
  const int row = threadIdx.x / kQuadSize;
  const int own_query = tile.first_query + threadIdx.x;
  const SoftmaxStatistics statistics =
      threadIdx.x < kQueryTile && own_query < queries.length()
          ? p.statistics[first_statistic(p, tile.batch, tile.head) + own_query]
          : SoftmaxStatistics::empty();
  const float expected_grad = dot_over_quad<Traits::kSize>(
      queries.matrix<T>(launch.params.grad_out, tile.head, p.value_size),
      queries.matrix<T>(p.out, tile.head, p.value_size), tile.first_query + row);
  __shared__ float expected_grads[kQueryTile];
  if (threadIdx.x % kQuadSize == 0) expected_grads[row] = expected_grad;
  __syncthreads();
  if (threadIdx.x < kQueryTile) {
    launch.terms[tile.index].set(
        threadIdx.x, ColumnTerms::of(statistics, expected_grads[threadIdx.x], p.score_unit));
  }
  if (launch.whole_heads()) return;
  if (launch.visits && threadIdx.x < kGroupWarps)
    launch.visits[tile.index * kGroupWarps + threadIdx.x] = 0;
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
  const Sequence queries(p.queries, tile.batch);
  if (tile.first_query >= queries.length()) return;
  GroupResult<Traits::kSize> sums(Unwritten{});
  PartialSums<Traits::kSize>(launch.partial_sums, tile.index).load(sums);
  store_fragments(sums, p.scale,
                  queries.matrix<T>(launch.params.grad_query, tile.head, p.head_size)
                      .from(tile.first_query + threadIdx.x / kWarpSize * kWarpRows));
}

namespace {

// How the work is divided, and the scratch that follows from it: counter, terms, visits, sums.
struct Plan {
  int64_t shares;  // over the batch
  int query_tiles;
  int key_tiles;
  Division division;
  size_t terms_bytes = 0;
  size_t visits_bytes = 0;
  size_t sums_bytes = 0;

  Plan(const AttentionBackwardParams& params, const BackwardSchedule& schedule) {
    const AttentionParams& p = params.forward;
    const int size = built_head_size(p);
    shares = int64_t{p.batch} * params.shares();
    query_tiles = ceil_div(p.queries.length, kQueryTile);
    key_tiles = ceil_div(p.keys.length, backward_shape(size).key_tile);
    const size_t tiles = p.query_tiles(kQueryTile);
    const size_t tiles_a_share = size_t{1} * params.heads_per_share * query_tiles;
    const size_t sums_a_tile = kQueryTile * size * sizeof(float);
    const size_t resident_bytes =
        std::min<int64_t>(shares, schedule.multiprocessors) * tiles_a_share * sums_a_tile;
    division = key_tiles == 1 || whole_heads_are_faster(resident_bytes, schedule)
                   ? Division::kWholeHeads
               : schedule.repeatable ? Division::kFixedOrder
                                     : Division::kAnyOrder;

    const bool is_whole = division == Division::kWholeHeads;
    if (!is_whole || tiles_a_share > backward_shape(size).kept_term_tiles)
      terms_bytes = tiles * sizeof(TileTerms);
    if (division == Division::kFixedOrder) visits_bytes = tiles * kGroupWarps * sizeof(int);
    if (key_tiles > 1) sums_bytes = is_whole ? resident_bytes : tiles * sums_a_tile;
  }

  size_t sums_offset() const { return round_up(kCounterBytes + terms_bytes + visits_bytes, 128); }

  // They are if their sums stay in L2, and they leave few multiprocessors idle in the last round.
  // Splitting them costs about one more key tile a head in its side kernels, and in fixed order a
  // quarter more on top.
  bool whole_heads_are_faster(size_t resident_bytes, const BackwardSchedule& schedule) const {
    const int multiprocessors = schedule.multiprocessors;
    const int split_tiles = key_tiles + 1 + (schedule.repeatable ? key_tiles / 4 : 0);
    return resident_bytes <= schedule.cached_bytes &&
           ceil_div(shares, multiprocessors) * key_tiles <=
               ceil_div(shares * split_tiles, multiprocessors);
  }
};

}  // namespace

int backward_key_tile(const AttentionParams& p) {
  return backward_shape(built_head_size(p)).key_tile;
}

size_t backward_scratch_bytes(const AttentionBackwardParams& params,
                              const BackwardSchedule& schedule) {
  const Plan plan(params, schedule);
  return plan.sums_offset() + plan.sums_bytes;
}

void launch_backward(const AttentionBackwardParams& params, const BackwardSchedule& schedule,
                     void* scratch, cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  const Plan plan(params, schedule);
  const bool is_whole = plan.division == Division::kWholeHeads,
             is_ordered = plan.division == Division::kFixedOrder;
  char* const bytes = static_cast<char*>(scratch);
  const int key_heads = p.heads / p.heads_per_key_head, items = is_whole ? 1 : plan.key_tiles;
  // Queries and grad_out in 16 bits, and the partial sums in 32.
  const int64_t bytes_a_head = int64_t{params.heads_per_share} * p.queries.length * p.head_size * 8;
  const bool counts = is_ordered || is_uneven(p, backward_key_tile(p), plan.shares * items);
  WorkOrder order =
      order_work(plan.shares, items, counts ? scratch : nullptr, bytes_a_head, stream);
  order.items_wait = is_ordered;
  const unsigned side_blocks = grid_size(int64_t{p.batch} * p.heads * plan.query_tiles);

  with_head_size(p, [&]<class Size, class T>(Size, T) {
    using Traits = BackwardTraits<Size::value>;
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
        Divisor(params.shares()),
        Divisor(p.heads_per_key_head),
        plan.division,
        plan.query_tiles,
        plan.terms_bytes > 0 ? reinterpret_cast<TileTerms*>(bytes + kCounterBytes) : nullptr,
        is_ordered ? reinterpret_cast<int*>(bytes + kCounterBytes + plan.terms_bytes) : nullptr,
        reinterpret_cast<float4*>(bytes + plan.sums_offset())};
    if (launch.terms != nullptr) {
      launch_kernel("attention_backward_terms", attention_backward_terms<Traits, T>,
                    {side_blocks, kQueryTile * kQuadSize}, stream, launch);
    }
    using Long = BackwardTraits<Size::value, has_long_kernels(Size::value)>;
    launch_kernel(
        "attention_backward",
        schedule.is_long ? attention_backward<Long, T> : attention_backward<Traits, T>,
        {static_cast<unsigned>(order.blocks.value()), kThreads, sizeof(BackwardStorage<Traits, T>)},
        stream, launch);
    if (is_whole) return;
    launch_kernel("attention_backward_round", attention_backward_round<Traits, T>,
                  {side_blocks, kGroupThreads}, stream, launch);
  });
}

}  // namespace tileformer::hopper
