// One warpgroup's asynchronous matrix products, on CuTe's wgmma atoms. Each warp holds 16 rows of
// the result, laid out as for mma.sync.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // results 80 wide
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/hopper/roles.cuh"
#include "common/warp_mma.cuh"

namespace tileformer::hopper {

namespace gmma = cute::SM90::GMMA;

template <int kColumns>
using GroupResult = Accumulator<kWarpRows, kColumns>;

template <class T>
using CuteType = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;

// Within the block's own shared memory: the higher bits of an address name the block in its
// cluster. They are cut from the base alone, which leaves constant offsets constant.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  constexpr uint32_t kBlockWindow = 1 << 18;
  const uint32_t base = cute::cast_smem_ptr_to_uint(&shared_storage<char>());
  return base % kBlockWindow + (cute::cast_smem_ptr_to_uint(pointer) - base);
}

// An operand in shared memory, from index `first` of its free axis on.
template <class T, class Tile, Summed kSummed>
class SharedOperand {
  using Geometry = OperandGeometry<Tile, kSummed>;

 public:
  using Element = T;
  static constexpr gmma::Major kMajor = kSummed == Summed::kRows ? gmma::Major::MN : gmma::Major::K;

  __device__ __forceinline__ explicit SharedOperand(const T* tile, int first = 0)
      : low_(shared_address(tile) / kVectorBytes + Geometry::start(first, 0) +
             static_cast<uint32_t>(Geometry::kFixedBits)) {}

  __device__ __forceinline__ uint64_t slice(int k, int further = 0) const {
    return Geometry::kFixedBits >> 32 << 32 | (low_ + Geometry::start(further, k));
  }

 private:
  uint32_t low_;
};

template <class T, class Tile>
using ByRows = SharedOperand<T, Tile, Summed::kColumns>;  // the tile's rows index the result
template <class T, class Tile>
using ByColumns = SharedOperand<T, Tile, Summed::kRows>;

// Operand A in registers: a result, rounded to T.
template <class T, int kColumns>
struct RegisterOperand {
  OperandSlice<kWarpRows> slices[kColumns / kSliceDepth];

  // Of row i, columns 2 * pair and the next.
  __device__ __forceinline__ uint32_t& word(int i, int pair) {
    return slices[pair / 2].pairs[i][pair % 2];
  }

  template <class Result>
  __device__ __forceinline__ void round_from(const Result& result) {
    for_each_word([&](int i, int pair, uint32_t& word) {
      word = pack_pair<T>(result.at[i][2 * pair], result.at[i][2 * pair + 1]);
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_word(Visit visit) {
#pragma unroll
    for (int pair = 0; pair < kColumns / kChunk; ++pair) {
#pragma unroll
      for (int i = 0; i < 2; ++i) visit(i, pair, word(i, pair));
    }
  }

  // From the warp's 16 rows of a tile. The first column is a multiple of kColumns.
  template <class Tile>
  __device__ __forceinline__ void load(const T* tile, TileCoordinate first) {
    for_each_slice<Tile>(tile, first, [](OperandSlice<kWarpRows>& a, uint32_t address) {
      asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a.atom(0, 0)), "=r"(a.atom(0, 1)), "=r"(a.atom(0, 2)), "=r"(a.atom(0, 3))
                   : "r"(address)
                   : "memory");
    });
  }

  // And to them.
  template <class Tile>
  __device__ __forceinline__ void store(T* tile, TileCoordinate first) {
    for_each_slice<Tile>(tile, first, [](OperandSlice<kWarpRows>& a, uint32_t address) {
      asm volatile(
          "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(a.atom(0, 0)),
          "r"(a.atom(0, 1)), "r"(a.atom(0, 2)), "r"(a.atom(0, 3)), "r"(address)
          : "memory");
    });
  }

  template <class Tile, class Visit>
  __device__ __forceinline__ void for_each_slice(const T* tile, TileCoordinate at, Visit visit) {
    static_assert(Tile::kPanel % kColumns == 0 || kColumns % Tile::kPanel == 0);
    const uint32_t first =
        cute::cast_smem_ptr_to_uint(tile + Tile::offset(at, matrices_down_first(lane_index())));
#pragma unroll
    for (int k = 0; k < kColumns; k += kSliceDepth)
      visit(slices[k / kSliceDepth], Tile::moved(first, {0, k}));
  }
};

// Stops the compiler from moving accesses to these registers across this point.
template <int kColumns>
__device__ __forceinline__ void pin(GroupResult<kColumns>& result) {
  result.for_each([](int, int, float& value) { cute::warpgroup_fence_operand(value); });
}

template <class T, int kColumns>
__device__ __forceinline__ void pin(RegisterOperand<T, kColumns>& operand) {
  operand.for_each_word([](int, int, uint32_t& word) { cute::warpgroup_fence_operand(word); });
}

// Waits until at most kPending products are running. `finished` are the others' registers.
template <int kPending = 0, class... Registers>
__device__ __forceinline__ void await_products(Registers&... finished) {
  cute::warpgroup_wait<kPending>();
  (pin(finished), ...);
}

// On kWidth of the result's columns, from kFirst on.
template <class Atom, int kWidth, int kFirst = 0, int kColumns, class... Operands>
__device__ __forceinline__ void issue(GroupResult<kColumns>& result, bool accumulate,
                                      const Operands&... operands) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Atom::fma(operands..., result.atom(0, kFirst / kChunk + kIndex / 4, kIndex % 4)...,
              accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
  (std::make_integer_sequence<int, kWidth / 2>{});
}

template <int kColumns>
using AtomShape = cute::Shape<cute::Int<kGroupRows>, cute::Int<kColumns>, cute::Int<kSliceDepth>>;

// result = a @ b, or +=, over kDepth terms, for a caller that opens and commits the batch itself.
template <int kDepth, int kColumns, class A, class B>
__device__ __forceinline__ void issue_from_shared(GroupResult<kColumns>& result, const A& a,
                                                  const B& b, bool accumulate) {
  using E = CuteType<typename B::Element>;
  using Atom =
      decltype(gmma::ss_op_selector<E, E, float, AtomShape<kColumns>, A::kMajor, B::kMajor>());
#pragma unroll
  for (int k = 0; k < kDepth; k += kSliceDepth) {
    issue<Atom, kColumns>(result, accumulate || k > 0, a.slice(k), b.slice(k));
  }
}

// The same with operand A in registers. ptxas wants one instruction's registers to fit in those
// that a thread has at launch, so a wide result may have to go in two halves.
template <bool kInHalves = false, int kColumns, class T, int kDepth, class B>
__device__ __forceinline__ void issue_from_registers(GroupResult<kColumns>& result,
                                                     RegisterOperand<T, kDepth>& a, const B& b,
                                                     bool accumulate) {
  using E = CuteType<T>;
  constexpr int kWidth = kInHalves ? kColumns / 2 : kColumns;
  using Atom =
      decltype(gmma::rs_op_selector<E, E, float, AtomShape<kWidth>, gmma::Major::K, B::kMajor>());
#pragma unroll
  for (int k = 0; k < kDepth; k += kSliceDepth) {
    OperandSlice<kWarpRows>& slice = a.slices[k / kSliceDepth];
    const auto from = [&]<int kFirst>() {
      issue<Atom, kWidth, kFirst>(result, accumulate || k > 0, slice.atom(0, 0), slice.atom(0, 1),
                                  slice.atom(0, 2), slice.atom(0, 3), b.slice(k, kFirst));
    };
    from.template operator()<0>();
    if constexpr (kInHalves) from.template operator()<kWidth>();
  }
}

// Starts result = a @ b, or +=, over kDepth terms.
template <int kDepth, int kColumns, class A, class B>
__device__ __forceinline__ void start_product(GroupResult<kColumns>& result, const A& a, const B& b,
                                              bool accumulate = false) {
  cute::warpgroup_arrive();
  issue_from_shared<kDepth>(result, a, b, accumulate);
  cute::warpgroup_commit_batch();
}

// Starts result += a @ b.
template <bool kInHalves = false, int kColumns, class T, int kDepth, class B>
__device__ __forceinline__ void start_adding(GroupResult<kColumns>& result,
                                             RegisterOperand<T, kDepth>& a, const B& b) {
  pin(a);
  pin(result);
  cute::warpgroup_arrive();
  issue_from_registers<kInHalves>(result, a, b, true);
  cute::warpgroup_commit_batch();
}

}  // namespace tileformer::hopper
