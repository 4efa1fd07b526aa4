// A resident block has five warpgroups:
//
//   the producer        one thread streams both operands in by TMA, and in FP8 a warp their scales
//   two multiply groups each accumulate 64 x 256 with wgmma, round it into shared memory, and go
//                       straight on to the next tile
//   two epilogue groups finish that tile meanwhile, in whole rows with 16-byte accesses
//
// So the tensor cores wait only for the rounding, however much arithmetic the epilogue has. An
// epilogue warp takes its 16 rows from one multiply warp, through their own pair of barriers.
#pragma once

#include <algorithm>

#include "common/dispatch.cuh"
#include "common/hopper/group_mma.cuh"
#include "common/hopper/roles.cuh"
#include "common/hopper/tma.cuh"
#include "common/launch.cuh"
#include "common/row_teams.cuh"
#include "kernels/gemm/hopper/fp8_scales.cuh"

namespace tileformer::hopper {

// The warps that multiply. The epilogue has as many.
constexpr int kTileWarps = kGemmTileRows / kWarpRows;
constexpr int kGemmThreads = (2 * kTileWarps + kGroupWarps) * kWarpSize;

// A tile's are read after its last stage has been released, when that many more may have begun.
constexpr int kColumnScaleSlots = kGemmStages + 1;

template <class T>
struct GemmStorage {
  T input[kGemmStages][InputTile::kSize];
  T weight[kGemmStages][ForwardWeightTile::kSize];
  T product[ProductTile::kSize];
  union {
    float column_sums[2][kTileWarps][kGemmTileColumns];        // only a backward has these,
    float column_scales[kColumnScaleSlots][kGemmTileColumns];  // and only a forward these
  };
  float row_factors[kGemmStages][kGemmTileRows];
  Ring<kGemmStages> operands;
  Ring<1> rows[kTileWarps];
};

// A forward's weight is [n, k], and a backward's [k, n]. A pair of weights share each tile.
enum class WeightForm : uint8_t { kForward, kForwardPair, kBackward };

// One stretch of the sum. Each block of a cluster has a weight, which may start further along.
struct GemmTerm {
  CUtensorMap input;
  CUtensorMap weights[kClusterSize];
  int firsts[kClusterSize];
  int k;           // in 16-bit elements
  bool is_k_by_n;  // the weights
};

struct GemmLaunch {
  GemmTerm terms[2];  // the second is the rider's
  int m, n;
  int k;      // of both, in whole stages
  int fp8_k;  // of the first, if that is in FP8
  Fp8Scales fp8;
  TileOrder order;

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    const int clusters = gridDim.x / kClusterSize;
#pragma unroll 1
    for (int index = blockIdx.x / kClusterSize; index < order.size(); index += clusters) {
      body(order.corner(index, blockIdx.x % kClusterSize));
    }
  }
};

// An epilogue warp's 16 rows of a tile. A lane has one pack of columns in each.
template <class T>
class ProductRows {
 public:
  __device__ __forceinline__ ProductRows(const GemmLaunch& launch, int warp, TileCoordinate corner,
                                         Ring<1>::Position position)
      : launch_(launch), warp_(warp), corner_(corner), position_(position) {}

  __device__ __forceinline__ TileCoordinate corner() const { return corner_; }
  __device__ __forceinline__ int width() const { return launch_.n; }
  __device__ __forceinline__ int height() const { return launch_.m - first_row(); }
  __device__ __forceinline__ int column() const {
    return corner_.column + lane_index() * kPackSize;
  }
  __device__ __forceinline__ int first_row() const { return corner_.row + warp_ * kWarpRows; }

  // How many of the rows exist in this lane's columns; possibly more than 16, or fewer than none.
  __device__ __forceinline__ int count() const { return column() < launch_.n ? height() : 0; }

  // Of the lane's pack in the first row of an [m, n] matrix.
  __device__ __forceinline__ int64_t offset() const {
    return int64_t{first_row()} * launch_.n + column();
  }

  template <class Element>
  __device__ __forceinline__ Element* in(const void* matrix) const {
    return static_cast<Element*>(const_cast<void*>(matrix)) + offset();
  }

  __device__ __forceinline__ void load_vector(float (&values)[kPackSize], const AnyVector& vector,
                                              float absent = 0.f) const {
    load_floats<true>(values, vector, column(), column() < launch_.n ? kPackSize : 0, absent);
  }

  __device__ __forceinline__ PackDropout<kWarpRows> dropout(const Dropout& site) const {
    return {site, PackPlace<kWarpRows>{first_row(), column()}};
  }

  // Rows are read between these two calls.
  __device__ __forceinline__ void await() const { ring().await_full(position_); }
  __device__ __forceinline__ void release() const { ring().empty(position_).arrive(); }

  __device__ __forceinline__ Pack<T> read(int row) const {
    return read(row, lane_index() * kPackSize);
  }

  __device__ __forceinline__ Pack<T> read(int row, unsigned column) const {
    const int offset =
        typename ProductTile::Layout{}(static_cast<unsigned>(warp_ * kWarpRows + row), column);
    return Pack<T>::template load<true>(shared().product + offset, kPackSize);
  }

  // Adds up every warp's sums into the tile's row of `partials`. With two buffers in turn, one
  // barrier a tile is enough.
  __device__ __forceinline__ void store_column_sums(const float (&sums)[kPackSize],
                                                    float* partials) const {
    static_assert(kTileWarps * kWarpSize == kGemmTileColumns);
    auto& by_warp = shared().column_sums[position_.lap];
    Pack<float>(sums).store<true>(&by_warp[warp_][lane_index() * kPackSize], kPackSize);
    asm volatile("bar.sync 3, %0;" ::"n"(kTileWarps * kWarpSize) : "memory");  // see Turns
    const int own = warp_ * kWarpSize + lane_index();
    float total = 0.f;
#pragma unroll
    for (const auto& of_warp : by_warp) total += of_warp[own];
    if (corner_.row < launch_.m && corner_.column + own < launch_.n) {
      partials[int64_t{corner_.row / kGemmTileRows} * launch_.n + corner_.column + own] = total;
    }
  }

 private:
  __device__ __forceinline__ static GemmStorage<T>& shared() {
    return shared_storage<GemmStorage<T>>();
  }
  __device__ __forceinline__ Ring<1>& ring() const { return shared().rows[warp_]; }

  const GemmLaunch& launch_;
  int warp_;
  TileCoordinate corner_;
  Ring<1>::Position position_;
};

// Each block of the cluster loads its own input, and half of the weights for both.
template <class T, WeightForm kForm>
__device__ __forceinline__ void stream_operands(const GemmLaunch& launch) {
  constexpr int kBoxes = ForwardWeightTile::kSize / WeightBox::kSize / kClusterSize;
  GemmStorage<T>& shared = shared_storage<GemmStorage<T>>();
  Ring<kGemmStages>::Position at;
  launch.for_each_tile([&](TileCoordinate corner) {
#pragma unroll 1
    for (const GemmTerm& term : launch.terms) {
#pragma unroll 1
      for (int k = 0; k < term.k; k += kGemmDepth, at.advance()) {
        Barrier& full = shared.operands.full(at);
        shared.operands.await_empty(at);
        full.arrive_expecting(kTileBytes<InputTile> + kTileBytes<ForwardWeightTile>);
        load_tile<InputTile>(shared.input[at.stage], term.input, {corner.row, k}, full);
        const int rank = blockIdx.x % kClusterSize, own_k = k - term.firsts[rank];
#pragma unroll
        for (int i = 0; i < kBoxes; ++i) {
          const int box = rank * kBoxes + i;
          const int n = kForm == WeightForm::kForwardPair ? corner.column / 2 + i * WeightBox::kRows
                                                          : corner.column + box * WeightBox::kRows;
          broadcast_box<kClusterSize>(
              shared.weight[at.stage] + box * WeightBox::kSize, term.weights[rank],
              kForm == WeightForm::kBackward && term.is_k_by_n ? TileCoordinate{own_k, n}
                                                               : TileCoordinate{n, own_k},
              full);
        }
      }
    }
  });
  // The other block's warps still arrive on this one's barriers, which must outlive that.
  for (int stage = 0; stage < kGemmStages; ++stage, at.advance()) shared.operands.await_empty(at);
}

template <class T, WeightForm kForm>
__device__ __forceinline__ void stream_scales(const GemmLaunch& launch) {
  GemmStorage<T>& shared = shared_storage<GemmStorage<T>>();
  Ring<kGemmStages>::Position at;
  Ring<kColumnScaleSlots>::Position slot;
  launch.for_each_tile([&](TileCoordinate corner) {
    RowFactors factors(launch.fp8, corner.row, launch.m, launch.fp8_k / kGemmDepth);
    if constexpr (kForm != WeightForm::kBackward) {
      const ColumnScales columns(launch.fp8, corner.column, launch.n,
                                 kForm == WeightForm::kForwardPair);
      shared.operands.await_empty(at);
      columns.write(shared.column_scales[slot.stage]);
      slot.advance();
    }
#pragma unroll 1
    for (int k = kGemmDepth; k <= launch.k; k += kGemmDepth, at.advance()) {
      const int stages_left = (launch.fp8_k - k) / kGemmDepth;
      shared.operands.await_empty(at);
      if (stages_left >= 0) factors.write(shared.row_factors[at.stage], stages_left);
      shared.operands.full(at).arrive();
      factors.fetch(stages_left > 1);
    }
  });
}

// In two halves: ptxas takes a wgmma 256 wide only where every thread starts with 154 registers.
template <class T, bool kBackward>
__device__ __forceinline__ void multiply_tiles(const GemmLaunch& launch, int warp) {
  constexpr int kHalf = kGemmTileColumns / 2;
  using Weights =
      std::conditional_t<kBackward, ByColumns<T, BackwardWeightTile>, ByRows<T, ForwardWeightTile>>;
  GemmStorage<T>& shared = shared_storage<GemmStorage<T>>();
  Ring<kGemmStages>::Position at;
  Ring<1>::Position rows;
  const auto put = [&](const GroupResult<kHalf>& half, int column) {
    RegisterOperand<T, kHalf> rounded;
    rounded.round_from(half);
    rounded.template store<ProductTile>(shared.product, {warp * kWarpRows, column});
  };
  const auto input_of_stage = [&] {
    return ByRows<T, InputTile>(shared.input[at.stage], warp / kGroupWarps * kGroupRows);
  };
  const auto release_stage = [&] {
    if (lane_index() < kClusterSize) shared.operands.empty(at).arrive_in_block(lane_index());
  };
  GroupResult<kHalf> left, right;
  // In FP8, so that one group scales while the other multiplies.
  const Turns<2> turns(warp / kGroupWarps);
  Ring<kColumnScaleSlots>::Position slot;
  launch.for_each_tile([&](TileCoordinate) {
    int k = 0;
#pragma unroll 1
    for (; k < launch.fp8_k; k += kGemmDepth, at.advance()) {
      using Fp8Weights = ByRows<T, ForwardWeightTile>;
      const auto input = input_of_stage();
      shared.operands.await_full(at);
      const float* own = shared.row_factors[at.stage] + warp * kWarpRows;
      const float factors[] = {own[fragment_row(lane_index(), 0)],
                               own[fragment_row(lane_index(), 1)]};
      pin(left), pin(right);
      turns.take();
      start_fp8_product(left, input, Fp8Weights(shared.weight[at.stage]), k > 0);
      start_fp8_product(right, input, Fp8Weights(shared.weight[at.stage], kHalf), k > 0);
      turns.pass();
      const bool has_factors = __any_sync(kWholeWarp, factors[0] != 1.f || factors[1] != 1.f);
      await_products(left, right);
      __syncwarp();
      release_stage();
      if (has_factors) {
        const auto scale = [&](int i, int, float& sum) { sum *= factors[i]; };
        left.for_each(scale), right.for_each(scale);
      }
    }
    if (!kBackward && launch.fp8.of_weight != nullptr) {
      scale_columns(left, shared.column_scales[slot.stage]);
      scale_columns(right, shared.column_scales[slot.stage] + kHalf);
      slot.advance();
    }
    pin(left), pin(right);
#pragma unroll 1
    for (; k < launch.k; k += kGemmDepth, at.advance()) {
      const auto input = input_of_stage();
      shared.operands.await_full(at);
      start_product<kGemmDepth>(left, input, Weights(shared.weight[at.stage]), k > 0);
      start_product<kGemmDepth>(right, input, Weights(shared.weight[at.stage], kHalf), k > 0);
      await_products();  // the other group's products keep the tensor cores busy
      release_stage();
    }
    pin(left), pin(right);
    shared.rows[warp].await_empty(rows);
    put(left, 0), put(right, kHalf);
    shared.rows[warp].full(rows).arrive();
    rows.advance();
  });
  turns.finish();
}

// `Epilogue` has `kForm`, and `finish(const ProductRows<T>&)`.
template <class T, class Epilogue>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kGemmThreads, 1)
    fused_gemm(const __grid_constant__ GemmLaunch launch,
               const __grid_constant__ Epilogue epilogue) {
  constexpr int kRegistersAtLaunch = 96;
  GemmStorage<T>& shared = shared_storage<GemmStorage<T>>();
  if (threadIdx.x == 0) {
    shared.operands.initialise(launch.fp8_k > 0 ? 1 + kWarpSize : 1, kClusterSize * kTileWarps);
    for (Ring<1>& rows : shared.rows) rows.initialise(kWarpSize, kWarpSize);
    publish_barriers();
  }
  cute::cluster_sync();
  await_earlier_kernels();

  const int warp = warp_index();
  if (warp < kTileWarps) {
    set_register_count<160, kRegistersAtLaunch>();
    multiply_tiles<T, Epilogue::kForm == WeightForm::kBackward>(launch, warp);
  } else if (warp < 2 * kTileWarps) {
    set_register_count<64, kRegistersAtLaunch>();
    Ring<1>::Position position;
    launch.for_each_tile([&](TileCoordinate corner) {
      epilogue.finish(ProductRows<T>(launch, warp - kTileWarps, corner, position));
      position.advance();
    });
  } else {
    set_register_count<32, kRegistersAtLaunch>();
    if (warp == 2 * kTileWarps + 1 && launch.fp8_k > 0) {
      stream_scales<T, Epilogue::kForm>(launch);
    } else if (warp == 2 * kTileWarps && cute::elect_one_sync()) {
      stream_operands<T, Epilogue::kForm>(launch);
    }
  }
}

template <class T, class Epilogue>
void launch_fused_gemm(const GemmOperands& p, const Epilogue& epilogue, cudaStream_t stream) {
  if (p.m == 0) return;
  constexpr bool kPair = Epilogue::kForm == WeightForm::kForwardPair;
  constexpr bool kBackward = Epilogue::kForm == WeightForm::kBackward;
  const auto term = [&](const Rider& operands, bool is_k_by_n) -> GemmTerm {
    if (operands.k == 0) return {};
    const auto map = [&](const Rider::Weight& weight) {
      return is_k_by_n ? matrix_map<WeightBox>(weight.data, weight.depth, p.n)
                       : matrix_map<WeightBox>(weight.data, p.n, weight.depth);
    };
    const Rider::Weight& other = kPair ? operands.other_weight : operands.weight;
    return {matrix_map<InputTile>(operands.a, p.m, operands.k),
            {map(operands.weight), map(other)},
            {operands.weight.first, other.first},
            operands.k,
            is_k_by_n};
  };
  const bool is_fp8 = p.fp8.of_a != nullptr;
  const int k = is_fp8 ? p.k / 2 : p.k;
  const GemmLaunch launch{
      {term({k, p.a, {p.weight, 0, k}, {p.other_weight, 0, k}}, kBackward && !is_fp8),
       term(p.rider, kBackward)},
      p.m,
      p.n,
      round_up(k, kGemmDepth) + round_up(p.rider.k, kGemmDepth),
      is_fp8 ? round_up(k, kGemmDepth) : 0,
      p.fp8,
      TileOrder::of(p.m, kPair ? 2 * p.n : p.n, k)};
  const int clusters = std::min(launch.order.size(), multiprocessor_count() / kClusterSize);
  launch_kernel("fused_gemm", fused_gemm<T, Epilogue>,
                {clusters * kClusterSize, kGemmThreads, sizeof(GemmStorage<T>)}, stream, launch,
                epilogue);
}

}  // namespace tileformer::hopper
