// The float32 backward, in one pass. With P the probabilities and D the dropout factors:
//
//   grad_scores = P * (D * (grad_out @ value^T) - sum(grad_out * out))
//   grad_value  = (D * P)^T @ grad_out
//   grad_key    = scale * grad_scores^T @ query
//   grad_query  = scale * grad_scores @ key
//
// A block owns a tile of keys, and streams the queries of several heads that share them. Its warps
// meet in shared memory for the last product, while the next queries arrive. Where one tile holds
// all keys, that is the whole backward. Otherwise a first kernel finds each query's terms and
// zeroes its gradient, and the blocks add to that.
#include <algorithm>

#include "kernels/attention/portable/float32/backward_step.cuh"
#include "kernels/attention/portable/float32/long_sum.cuh"

namespace tileformer::portable::float32 {

// So many `blocks` take turns at a head's tiles of keys. To fix the order of the query gradient's
// sum, there are as many rounds, a launch each, and no two blocks of a round have the same queries.
struct BackwardPlan {
  int tiles;
  int blocks;
  int rounds;
  int round;
  int round_queries;
  float largest_split;
  bool aligned;
  RowTerms* terms;  // laid out as the statistics, with more than one tile
};

namespace {

constexpr int kPreparedRows = 64;

__device__ __forceinline__ const RowStatistics* statistics_of(const AttentionParams& p) {
  return reinterpret_cast<const RowStatistics*>(p.statistics);
}

}  // namespace

__global__ void __launch_bounds__(kPreparedRows* kLanesPerQuery)
    attention_prepare_queries(const __grid_constant__ AttentionBackwardParams params,
                              const BackwardPlan plan) {
  await_earlier_kernels();
  const AttentionParams& p = params.forward;
  const BlockPlace place(p.heads, ceil_div(p.queries.length, kPreparedRows));
  const Sequence queries(p.queries, place.batch);
  const int64_t first_row = first_statistic(p, place.batch, place.head);
  const int row = place.tile * kPreparedRows + threadIdx.x / kLanesPerQuery;
  const RowTerms terms = row_terms(queries.matrix<float>(params.grad_out, place.head, p.value_size),
                                   queries.matrix<float>(p.out, place.head, p.value_size),
                                   statistics_of(p) + first_row, row, plan.aligned);
  if (row >= queries.length()) return;
  if (threadIdx.x % kLanesPerQuery == 0) plan.terms[first_row + row] = terms;
  const Rows grad_query = queries.matrix<float>(params.grad_query, place.head, p.head_size);
  for (int column = threadIdx.x % kLanesPerQuery * kVectorFloats; column < p.head_size;
       column += kLanesPerQuery * kVectorFloats) {
    Run<kVectorFloats>{}.write(grad_query.from(row, column).data, p.head_size - column,
                               plan.aligned);
  }
}

namespace {

// One head's queries, as they pass a block's keys.
template <class Traits>
class QueryStream {
  using Tile = typename Traits::Tile;
  static constexpr int kStep = Traits::kStep;

 public:
  const HeadMasking<float> masking;

  __device__ __forceinline__ QueryStream(const AttentionBackwardParams& params,
                                         const BackwardPlan& plan, const BlockPlace& place,
                                         int head, Span keys, int key_count, int warp)
      : masking(params.forward, place.batch, head,
                Sequence(params.forward.queries, place.batch).length(), key_count),
        params_(params),
        p_(params.forward),
        plan_(plan),
        queries_(p_.queries, place.batch),
        head_(head),
        batch_(place.batch),
        first_row_(first_statistic(p_, place.batch, head)),
        keys_(keys),
        warp_(warp) {
    const int turn = place.tile + plan.round;
    const int first = plan.rounds == 1
                          ? 0
                          : (turn < plan.rounds ? turn : turn - plan.rounds) * plan.round_queries;
    next_ = has_all_keys() ? 0 : max(first, masking.first_query(keys.begin) / kStep * kStep);
    end_ = min(first + plan.round_queries, queries_.length());
    if (!has_all_keys()) end_ = min(end_, round_up(masking.end_query(keys.end), kStep));
  }

  // Starts to bring the next step that is not wholly masked. Returns whether there is one.
  __device__ __forceinline__ bool fetch(uint64_t dropout_key) {
    for (; next_ < end_; next_ += kStep) {
      needs_ = masking.needs({next_, next_ + kStep}, keys_);
      if (needs_ != kSkipTile) break;
      if (!has_all_keys()) continue;
      // Nobody else writes these queries' zeros.
      needs_ = 0;
      for (int m = 0; m < kMaskCount; ++m) needs_ |= (p_.masking.masks[m].data != nullptr) << m;
      break;
    }
    if (next_ >= end_) return false;

    auto& shared = block_storage<Traits>();
    const int rows = copy().rows;
    const Rows gGradOut = matrix(params_.grad_out, p_.value_size).from(next_);
    copy().start(shared.queries, matrix(p_.query, p_.head_size).from(next_), plan_.aligned);
    copy().start(shared.grad_out, gGradOut, plan_.aligned);
    if (has_all_keys()) {
#pragma unroll 1
      for (int row = threadIdx.x / kLanesPerQuery; row < rows; row += blockDim.x / kLanesPerQuery) {
        const RowTerms terms =
            row_terms(gGradOut, matrix(p_.out, p_.value_size).from(next_),
                      statistics_of(p_) + first_row_ + next_, row, plan_.aligned);
        if (threadIdx.x % kLanesPerQuery == 0) shared.terms[row] = terms;
      }
    } else {
#pragma unroll 1
      for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        start_copy<sizeof(RowTerms)>(&shared.terms[row], plan_.terms + first_row_ + next_ + row,
                                     next_ + row < end_);
      }
    }
    if (p_.dropout.active()) {
      const int64_t first_row = first_score_row(p_, batch_, head_) + next_;
      const unsigned words = ceil_div(keys_.end - keys_.begin, kKeepWordBits);
#pragma unroll 1
      for (unsigned index = threadIdx.x; index < words * kStep; index += blockDim.x) {
        shared.keep_bits.words[index / kStep][index % kStep] = p_.dropout.keep_word(
            dropout_key, first_row + index % kStep, keys_.begin / kKeepWordBits + index / kStep);
      }
    }
    return true;
  }

  // Once this warp's copies have landed, waits for everybody's.
  __device__ __forceinline__ Step receive(float largest_resident) {
    const auto& shared = block_storage<Traits>();
    const float largest = copy().largest(shared.queries, shared.grad_out);
    bool has_huge = __syncthreads_or(fmaxf(largest, largest_resident) > plan_.largest_split);
    bool has_noise = false;
    const Span queries{next_, min(next_ + kStep, end_)};
#pragma unroll
    for (int first = 0; first < kStep; first += kWarpSize) {
      const RowTerms terms = shared.terms[min(first + lane_index(), queries.end - 1 - next_)];
      has_huge |= fabsf(terms.expected_grad) > kLargestExpectedGrad;
      has_noise |= terms.noise > 0.f;
    }
    next_ += kStep;
    return {queries, needs_, __any_sync(kWholeWarp, has_huge) != 0,
            __any_sync(kWholeWarp, has_noise) != 0};
  }

  // The warps take turns at the pieces of a step's gradient.
  __device__ __forceinline__ void put_gradient(const Step& step) const {
    constexpr int kColumns = Traits::GradQuery::kColumns;
    constexpr unsigned kAcross = Tile::kColumns / kColumns;
    const unsigned pieces = ceil_div(step.queries.end - step.queries.begin, kAtomRows) * kAcross;
#pragma unroll 1
    for (unsigned index = warp_; index < pieces; index += warp_count()) {
      const int query = step.queries.begin + index / kAcross * kAtomRows;
      const int column = index % kAcross * kColumns;
      const int keys = min(masking.end_key(query + kAtomRows), keys_.end) - keys_.begin;
      if (column >= p_.head_size) continue;
      auto piece = grad_query_piece<Traits>(index / kAcross, column, keys, p_.scale, step.has_huge);
      put_grad_query(piece, matrix(params_.grad_query, p_.head_size).from(query, column),
                     !has_all_keys(), plan_.aligned);
    }
  }

 private:
  __device__ __forceinline__ bool has_all_keys() const { return plan_.tiles == 1; }

  __device__ __forceinline__ Rows matrix(const HeadTensor& tensor, int columns) const {
    return queries_.matrix<float>(tensor, head_, columns);
  }

  __device__ __forceinline__ WarpCopy<Tile> copy() const {
    return {warp_, warp_count(), min(kStep, round_up(end_ - next_, Traits::kSlab))};
  }

  const AttentionBackwardParams& params_;
  const AttentionParams& p_;
  const BackwardPlan& plan_;
  Sequence queries_;
  int head_;
  int batch_;
  int64_t first_row_;  // among the statistics
  Span keys_;
  int warp_;
  int next_;
  int end_;
  TileNeeds needs_ = 0;
};

}  // namespace

template <size_t kShape>
__global__ void __launch_bounds__(BackwardTraits<kShape>::kMostThreads,
                                  BackwardTraits<kShape>::kBlocks)
    attention_backward(const __grid_constant__ AttentionBackwardParams params,
                       const __grid_constant__ BackwardPlan plan) {
  await_earlier_kernels();
  using Traits = BackwardTraits<kShape>;
  const AttentionParams& p = params.forward;
  const BlockPlace place(params.heads_per_share == 1 ? p.heads : params.shares(), plan.blocks);
  const int first_head = place.head * params.heads_per_share;
  const Sequence keys(p.keys, place.batch);
  const int block_rows = warp_count() * Traits::kWarpRows;
  const int warp = warp_index();
  const uint64_t dropout_key = p.dropout.key();
  const auto unchanged = [](int) { return 1.f; };

#pragma unroll 1
  for (int tile = place.tile; tile < plan.tiles; tile += plan.blocks) {
    const Span block_keys{tile * block_rows, (tile + 1) * block_rows};
    if (tile > 0 && block_keys.begin >= keys.length()) return;
    if (tile != place.tile) __syncthreads();  // everybody has left the last tile's keys
    KeyWarp<Traits> own(p, warp, block_keys.begin);
    const auto own_rows = [&](const HeadTensor& tensor, int head, int columns) {
      return keys.matrix<float>(tensor, head, columns).from(own.first_key());
    };
    const int key_head = p.heads_per_key_head == 1 ? first_head : first_head / p.heads_per_key_head;
    own.fetch(own_rows(p.key, key_head, p.head_size), own_rows(p.value, key_head, p.value_size),
              plan.aligned);

    float largest_resident = 0.f;
    unsigned steps = 0;
    constexpr int kBankedSteps = kBankedTerms / Traits::kStep;
    Bank<typename Traits::Result> key_bank, value_bank;
#pragma unroll 1
    for (int member = 0; member < params.heads_per_share; ++member) {
      QueryStream<Traits> stream(params, plan, place, first_head + member, block_keys,
                                 keys.length(), warp);
      for (Step step{};; ++steps) {
        const bool has_next = stream.fetch(dropout_key);
        stream.put_gradient(step);
        if (!has_next) break;
        if (steps % kBankedSteps == 0 && steps > 0) {
          key_bank.deposit(own.grad_key, steps == kBankedSteps, unchanged);
          value_bank.deposit(own.grad_value, steps == kBankedSteps, unchanged);
        }
        await_warp_copies();
        if (steps == 0) largest_resident = own.load();
        step = stream.receive(largest_resident);
        own.differentiate(stream.masking, step);
        __syncthreads();  // the scores' gradient is whole, and the queries may be overwritten
      }
    }

    await_warp_copies();  // with no step, the keys are still on their way
    if (steps > kBankedSteps) {
      key_bank.withdraw(own.grad_key, unchanged);
      value_bank.withdraw(own.grad_value, unchanged);
    }
    store_rows(own.grad_key, own_rows(params.grad_key, place.head, p.head_size), plan.aligned,
               plan.round > 0);
    store_rows(own.grad_value, own_rows(params.grad_value, place.head, p.value_size), plan.aligned,
               plan.round > 0);
  }
}

namespace {

// Enough to fill the GPU, while a round still has some steps to make up for its launch.
int repeatable_rounds(const TileShape& shape, int64_t shares, int tiles, int queries) {
  constexpr int kFewestQueries = 128;
  const int64_t blocks = int64_t{multiprocessor_count()} * shape.blocks_per_multiprocessor;
  const int64_t most =
      std::min({blocks / shares, int64_t{tiles}, int64_t{queries / kFewestQueries}});
  return ceil_div(tiles, ceil_div(tiles, static_cast<int>(std::max<int64_t>(most, 1))));
}

}  // namespace

size_t backward_scratch_bytes(const AttentionParams& p) {
  size_t bytes = 0;
  with_shape<kBackwardShapes>(p, p.keys.length, [&](auto shape) {
    if (Tiling::of(kBackwardShapes[shape], p.keys.length).tiles == 1) return;
    bytes = sizeof(RowTerms) * p.query_rows();
  });
  return bytes;
}

void launch_backward(const AttentionBackwardParams& params, bool repeatable, void* scratch,
                     cudaStream_t stream) {
  const AttentionParams& p = params.forward;
  const int64_t shares = int64_t{p.batch} * params.shares();
  if (shares == 0) return;
  with_shape<kBackwardShapes>(p, p.keys.length, [&](auto shape) {
    using Traits = BackwardTraits<shape.value>;
    const auto [tiles, warps] = Tiling::of(Traits::kShape, p.keys.length);
    const int rounds =
        repeatable ? repeatable_rounds(Traits::kShape, shares, tiles, p.queries.length) : 1;
    BackwardPlan plan{.tiles = tiles,
                      .blocks = repeatable ? rounds : tiles,
                      .rounds = rounds,
                      .round_queries = round_up(ceil_div(p.queries.length, rounds), Traits::kStep),
                      .largest_split = kLargestSplitInput / std::max(p.dropout.scale, 1.F),
                      .aligned = rows_are_aligned(p, {params.grad_out, params.grad_query,
                                                      params.grad_key, params.grad_value}),
                      .terms = static_cast<RowTerms*>(scratch)};
    if (tiles > 1) {
      const int64_t blocks = int64_t{p.batch} * p.heads * ceil_div(p.queries.length, kPreparedRows);
      launch_kernel("attention_prepare_queries", attention_prepare_queries,
                    {grid_size(blocks), kPreparedRows * kLanesPerQuery}, stream, params, plan);
    }
    for (; plan.round != rounds; ++plan.round) {
      launch<Traits>(attention_backward<shape.value>, "attention_backward", shares * plan.blocks,
                     warps, stream, params, plan);
    }
  });
}

}  // namespace tileformer::portable::float32
