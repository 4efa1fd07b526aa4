// A resident block has one producer thread and three warpgroups. The producer decides what comes
// next, and streams it in by TMA: an item's queries, then its keys and values a tile at a time.
// A warpgroup takes 64 of the queries through scores, online softmax and the product with the
// values. The three are not held in step, so one's softmax runs beside the others' products.
#include "common/fragment_store.cuh"
#include "common/hopper/roles.cuh"
#include "common/launch.cuh"
#include "kernels/attention/hopper/launch.cuh"
#include "kernels/attention/hopper/quad_dropout.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/online_softmax.cuh"

namespace tileformer::hopper {

struct ForwardLaunch {
  CUtensorMap query, key, value;
  AttentionParams params;
  WorkOrder order;
};

namespace {

constexpr int kGroups = ForwardShape::kGroups;

// Up to three units of 64 queries. They go to the warpgroups in turn, from where the last item
// left off, so that items of two units keep all three busy.
struct alignas(16) Item {
  int batch, head, first_query;
  int units;  // none ends the block
  int first_group;
  int queries, keys;
  int64_t first_row;  // the head's, in [batch, heads, queries]
  void* out;          // the head's
};

struct alignas(16) Step {
  int first_key;
  TileNeeds needs;
  int last;
};

template <class Traits, class T>
struct Storage {
  static constexpr ForwardShape kShape = Traits::kShape;
  using QueryRing = Ring<kShape.query_stages>;
  using ItemPosition = typename Ring<kShape.query_stages + 1>::Position;
  using KeyRing = Ring<kShape.key_stages>;
  using ValueRing = Ring<kShape.value_stages>;

  T query[kShape.query_stages][kGroups][Traits::QueryTile::kSize];
  T key[kShape.key_stages][Traits::KeyTile::kSize];
  T value[kShape.value_stages][Traits::KeyTile::kSize];
  Item items[kShape.query_stages + 1];  // each is still read after its queries are released
  uint64_t dropout_key;
  Step steps[kShape.key_stages];
  QueryRing queries;
  KeyRing keys;
  ValueRing values;
};

template <class Traits, class T>
class Producer {
  using Shared = Storage<Traits, T>;

 public:
  __device__ __forceinline__ explicit Producer(const ForwardLaunch& launch) : launch_(launch) {}

  __device__ __forceinline__ void run() {
    const AttentionParams& p = launch_.params;
    const WorkOrder& order = launch_.order;
    shared_storage<Shared>().dropout_key = p.dropout.key();
    int first_group = 0;
    for (int index = blockIdx.x; index < order.size(); index = order.index_after(index)) {
      const WorkItem work = order.item(index);
      // From the end, which the projection has left in L2; but packed sequences come longest first.
      const int batch = p.queries.starts ? work.head / p.heads : p.batch - 1 - work.head / p.heads;
      const int head = work.head % p.heads;
      const Sequence queries(p.queries, batch);
      const Span units = units_of(order.tiles - 1 - work.tile, queries.length());
      if (units.begin >= units.end) continue;
      const Item item{batch,
                      head,
                      units.begin * kGroupRows,
                      units.end - units.begin,
                      first_group,
                      queries.length(),
                      Sequence(p.keys, batch).length(),
                      first_score_row(p, batch, head),
                      queries.matrix<T>(p.out, head, 0).data};
      send_queries(item);
      send_keys(item);
      first_group = (first_group + item.units) % kGroups;
    }
    send_queries({});
  }

 private:
  // Four units make two items of two, and not three and one.
  __device__ __forceinline__ static Span units_of(int tile, int queries) {
    const int units = ceil_div(queries, kGroupRows);
    const int tiles = ceil_div(units, kGroups);
    const int short_tiles = tiles * kGroups - units;
    const auto start = [&](int t) { return min(t * kGroups - min(t, short_tiles), units); };
    return tiles == 1 ? Span{tile * units, units} : Span{start(tile), start(tile + 1)};
  }

  __device__ __forceinline__ void send_queries(const Item& item) {
    using Tile = typename Traits::QueryTile;
    Shared& shared = shared_storage<Shared>();
    shared.queries.await_empty(query_);
    shared.items[item_.stage] = item;
    item_.advance();
    Barrier& full = shared.queries.full(query_);
    full.arrive_expecting(item.units * kTileBytes<Tile>);
    HeadPlace place = place_of(launch_.params.queries, item.batch, item.head, item.first_query);
#pragma unroll 1
    for (int unit = 0; unit < item.units; ++unit, place.row += kGroupRows) {
      load_tile<Tile>(shared.query[query_.stage][unit], launch_.query, place, full);
    }
    query_.advance();
  }

  // Each step is held back until the next is found, so that it can say whether it is the last.
  __device__ __forceinline__ void send_keys(const Item& item) {
    const HeadMasking masking(launch_.params, item.batch, item.head, item.queries, item.keys);
    const Span queries{item.first_query, item.first_query + item.units * kGroupRows};
    const int end = masking.end_key(queries.end);
    Step held{0, kSkipTile};
#pragma unroll 1
    for (int key = 0; !held.last; key += kKeyTile) {
      held.last = key >= end;
      const TileNeeds needs = held.last ? 0 : masking.needs(queries, {key, key + kKeyTile});
      if (needs == kSkipTile) continue;
      if (held.needs != kSkipTile || held.last) send_step(item, held);
      held.first_key = key, held.needs = needs;
    }
  }

  __device__ __forceinline__ void send_step(const Item& item, const Step& step) {
    using Tile = typename Traits::KeyTile;
    Shared& shared = shared_storage<Shared>();
    const AttentionParams& p = launch_.params;
    const HeadPlace place =
        place_of(p.keys, item.batch, item.head / p.heads_per_key_head, step.first_key);
    shared.keys.await_empty(key_);
    shared.steps[key_.stage] = step;
    shared.keys.full(key_).arrive_expecting(kTileBytes<Tile>);
    load_tile<Tile>(shared.key[key_.stage], launch_.key, place, shared.keys.full(key_));
    key_.advance();
    shared.values.await_empty(value_);
    shared.values.full(value_).arrive_expecting(kTileBytes<Tile>);
    load_tile<Tile>(shared.value[value_.stage], launch_.value, place, shared.values.full(value_));
    value_.advance();
  }

  const ForwardLaunch& launch_;
  typename Shared::QueryRing::Position query_;
  typename Shared::ItemPosition item_;
  typename Shared::KeyRing::Position key_;
  typename Shared::ValueRing::Position value_;
};

template <class Traits, class T>
class QueryGroup {
  using Shared = Storage<Traits, T>;
  using Scores = GroupResult<kKeyTile>;
  using Out = GroupResult<Traits::kSize>;
  using Softmax = OnlineSoftmax<Scores::kLaneRows>;

 public:
  __device__ __forceinline__ QueryGroup(const AttentionParams& p, int warp) : p_(p), warp_(warp) {}

  __device__ __forceinline__ void run() {
    Shared& shared = shared_storage<Shared>();
    for (;; item_.advance()) {
      shared.queries.await_full(query_);
      if (item().units == 0) return;
      const int turn = warp_ / kGroupWarps - item().first_group;
      const int unit = turn < 0 ? turn + kGroups : turn;
      unit < item().units ? attend(unit) : pass();
    }
  }

 private:
  // Read from shared memory when needed, which leaves the registers to the products.
  __device__ __forceinline__ const Item& item() const {
    return shared_storage<Shared>().items[item_.stage];
  }

  __device__ __forceinline__ HeadMasking masking() const {
    return {p_, item().batch, item().head, item().queries, item().keys};
  }

  __device__ __forceinline__ void pass() {
    Shared& shared = shared_storage<Shared>();
    for (bool last = false; !last;) {
      shared.keys.await_full(key_);
      last = shared.steps[key_.stage].last;
      release_keys(last);
      shared.values.await_full(value_);
      shared.values.release(value_);
    }
  }

  __device__ __forceinline__ void attend(int unit) {
    Shared& shared = shared_storage<Shared>();
    const int first_query = item().first_query + unit * kGroupRows;
    const int warp_query = first_query + warp_ % kGroupWarps * kWarpRows;
    const int end_key = masking().end_key(first_query + kGroupRows);
    const int end_of_plain_keys = masking().end_of_plain_keys(warp_query);
    const ByRows<T, typename Traits::QueryTile> queries(shared.query[query_.stage][unit]);
    Out out;
    Softmax softmax(HeadMasking::score_unit(p_));

    for (bool last = false; !last; shared.values.release(value_)) {
      Scores scores(Unwritten{});
      shared.keys.await_full(key_);
      start_product<Traits::kSize>(scores, queries,
                                   ByRows<T, typename Traits::KeyTile>(shared.key[key_.stage]));
      // Shared memory answers slowly while the tensor cores read it, so this goes under the
      // product.
      const Step step = shared.steps[key_.stage];
      QuadDropout dropout;
      if (p_.dropout.active()) {
        dropout.draw(p_.dropout, shared.dropout_key, item().first_row + warp_query, step.first_key);
      }
      await_products(scores);
      release_keys(last = step.last);

      const int width = step.needs == kSkipTile ? 0 : end_key - step.first_key;
      if (__builtin_expect(step.first_key + kKeyTile > end_of_plain_keys && width > 0, false)) {
        masking().template apply<false>(scores, warp_query, step.first_key, step.needs);
      }
      if (__builtin_expect(width > 96, true)) {
        absorb<128>(scores, width, softmax, dropout, out);
      } else if (width > 64) {
        absorb<96>(scores, width, softmax, dropout, out);
      } else if (width > 32) {
        absorb<64>(scores, width, softmax, dropout, out);
      } else if (width > 0) {
        absorb<32>(scores, width, softmax, dropout, out);
      } else {
        shared.values.await_full(value_);
      }
    }
    write_out(warp_query, softmax, out);
  }

  __device__ __forceinline__ void write_out(int warp_query, const Softmax& softmax,
                                            Out& out) const {
    const Item at = item();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const SoftmaxStatistics statistics = softmax.finish(i, out, p_.dropout.scale);
      const int query = warp_query + fragment_row(lane_index(), i);
      if (p_.statistics && lane_index() % kQuadSize == 0 && query < at.queries) {
        p_.statistics[at.first_row + query] = statistics;
      }
    }
    const GlobalMatrix<T> gOut{static_cast<T*>(at.out), p_.out.row_stride, at.queries,
                               p_.value_size};
    store_fragments(out, 1.f, gOut.from(warp_query));
  }

  __device__ __forceinline__ void release_keys(bool and_queries) {
    Shared& shared = shared_storage<Shared>();
    shared.keys.release(key_);
    if (and_queries) shared.queries.release(query_);
  }

  // Only the first `width` keys can be visible. Those from kWidth on cost nothing from here on.
  template <int kWidth>
  __device__ __forceinline__ void absorb(Scores& scores, int width, Softmax& softmax,
                                         const QuadDropout& dropout, Out& out) {
    Shared& shared = shared_storage<Shared>();
    if (width < kWidth) {
      const int room = width - fragment_column(lane_index(), 0);
      scores.for_each([&](int, int j, float& score) {
        const int column = fragment_column(0, j);
        if (column >= kWidth - 32 && column < kWidth && column >= room) score = -INFINITY;
      });
    }
    softmax.absorb<kWidth>(scores, out);
    softmax.settle();
    RegisterOperand<T, kWidth> probs;
    probs.round_from(scores);
    if (p_.dropout.active()) dropout.apply(probs);
    shared.values.await_full(value_);
    start_adding(out, probs, ByColumns<T, typename Traits::KeyTile>(shared.value[value_.stage]));
    await_products(out, probs);
  }

  const AttentionParams& p_;
  int warp_;
  typename Shared::QueryRing::Position query_;
  typename Shared::ItemPosition item_;
  typename Shared::KeyRing::Position key_;
  typename Shared::ValueRing::Position value_;
};

int query_tiles(const AttentionParams& p) {
  return ceil_div(p.queries.length, kGroups * kGroupRows);
}

}  // namespace

template <class Traits, class T>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    attention_forward(const __grid_constant__ ForwardLaunch launch) {
  constexpr int kWarps = kGroups * kGroupWarps;
  auto& shared = shared_storage<Storage<Traits, T>>();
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
    set_register_count<ForwardShape::kProducerRegisters, ForwardShape::kRegistersAtLaunch>();
    if (warp == kWarps && cute::elect_one_sync()) Producer<Traits, T>(launch).run();
  } else {
    set_register_count<ForwardShape::kGroupRegisters, ForwardShape::kRegistersAtLaunch>();
    QueryGroup<Traits, T>(launch.params, warp).run();
  }
}

void launch_forward(const AttentionParams& p, void* scratch, cudaStream_t stream) {
  const int key_heads = p.heads / p.heads_per_key_head;
  const int64_t bytes_a_head = int64_t{p.keys.length} * (p.head_size + p.value_size) * 2;
  with_traits<ForwardTraits>(p, [&]<class Traits, class T>(Traits, T) {
    using KeyTile = typename Traits::KeyTile;
    const ForwardLaunch launch{
        head_map<typename Traits::QueryTile>(p, p.query, p.queries, p.heads, p.head_size),
        head_map<KeyTile>(p, p.key, p.keys, key_heads, p.head_size),
        head_map<KeyTile>(p, p.value, p.keys, key_heads, p.value_size), p,
        order_work(p, int64_t{p.batch} * p.heads, query_tiles(p), scratch, bytes_a_head, stream)};
    launch_kernel("attention_forward", attention_forward<Traits, T>,
                  {launch.order.blocks, (kGroups + 1) * kGroupThreads, sizeof(Storage<Traits, T>)},
                  stream, launch);
  });
}

}  // namespace tileformer::hopper
