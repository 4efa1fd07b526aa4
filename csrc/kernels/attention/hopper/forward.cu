// A resident block has one producer thread and two or three warpgroups. The producer decides what
// comes next, and streams it in by TMA: an item's queries, then its keys and values a tile at a
// time. One warpgroup's softmax runs beside the others' products.
#include "common/launch.cuh"
#include "kernels/attention/hopper/forward_groups.cuh"
#include "kernels/attention/hopper/forward_producer.cuh"

namespace tileformer::hopper {

template <class Traits, class T>
__global__ void __launch_bounds__((Traits::kGroups + 1) * kGroupThreads, 1)
    attention_forward(const __grid_constant__ ForwardLaunch launch) {
  constexpr ForwardRegisters kRegisters = forward_registers(Traits::kGroups);
  constexpr int kWarps = Traits::kGroups * kGroupWarps;
  auto& shared = shared_storage<ForwardStorage<Traits, T>>();
  if (threadIdx.x == 0) {
    shared.queries.initialise(1, kWarps * kWarpSize);
    shared.keys.initialise(1, kWarps * kWarpSize);
    shared.values.initialise(1, kWarps * kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp >= kWarps) {
    set_register_count<kRegisters.producer, kRegisters.at_launch>();
    if (warp == kWarps && cute::elect_one_sync()) ForwardProducer<Traits, T>(launch).run();
  } else {
    set_register_count<kRegisters.group, kRegisters.at_launch>();
    using Group = std::conditional_t<Traits::kPace == Pace::kFree, FreeGroup<Traits, T>,
                                     GroupInTurns<Traits, T>>;
    Group(launch.params, warp).run();
  }
}

namespace {

template <class Traits, class T>
void launch_shape(const AttentionParams& p, void* scratch, cudaStream_t stream) {
  using KeyTile = typename Traits::KeyTile;
  const int key_heads = p.heads / p.heads_per_key_head;
  const int64_t heads = int64_t{p.batch} * p.heads * p.key_splits;
  const int units = ceil_div(p.queries.length, kGroupRows);
  // Free groups leave some of their number idle, sooner than multiprocessors.
  int units_each = Traits::kGroups;
  while (Traits::kPace == Pace::kFree && units_each > 1 &&
         heads * ceil_div(units, units_each - 1) <= multiprocessor_count()) {
    --units_each;
  }
  const int tiles = ceil_div(units, units_each);
  const int64_t bytes_a_head =
      ceil_div(int64_t{p.keys.length} * (p.head_size + p.value_size) * 2, p.heads_per_key_head);
  void* const counter = is_uneven(p, Traits::kKeyTile, heads * tiles) ? scratch : nullptr;
  const ForwardLaunch launch{
      head_map<typename Traits::QueryTile>(p, p.query, p.queries, p.heads, p.head_size),
      head_map<KeyTile>(p, p.key, p.keys, key_heads, p.head_size),
      head_map<KeyTile>(p, p.value, p.keys, key_heads, p.value_size),
      p,
      order_work(heads, tiles, counter, bytes_a_head, stream),
      Divisor(units_each),
      Divisor(p.heads * p.key_splits),
      Divisor(p.key_splits),
      Divisor(p.heads_per_key_head)};
  launch_kernel("attention_forward", attention_forward<Traits, T>,
                {static_cast<unsigned>(launch.order.blocks.value()),
                 (Traits::kGroups + 1) * kGroupThreads, sizeof(ForwardStorage<Traits, T>)},
                stream, launch);
}

}  // namespace

int forward_query_tile(const AttentionParams& p, bool is_long) {
  return forward_shape(built_head_size(p), is_long).groups * kGroupRows;
}

void launch_forward(const AttentionParams& p, bool is_long, void* scratch, cudaStream_t stream) {
  with_head_size(p, [&]<class Size, class T>(Size, T) {
    if (is_long)
      return launch_shape<ForwardTraits<Size::value, has_long_kernels(Size::value)>, T>(p, scratch,
                                                                                        stream);
    launch_shape<ForwardTraits<Size::value, false>, T>(p, scratch, stream);
  });
}

}  // namespace tileformer::hopper
