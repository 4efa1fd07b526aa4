#include "ops/layer/cached.h"

#include "common/recently_used.h"
#include "kernels/decode/plan.h"
#include "ops/layer/checked_call.h"
#include "tuning/host.h"

namespace tileformer::layer {
namespace {

Arguments cached_arguments(Part part, std::string_view text, at::TensorList tensors,
                           const MaybeTensor& cos, const MaybeTensor& sin, const HeldMemory* memory,
                           MaybeDtype autocast) {
  Arguments arguments{
      .description = described(text),
      .tensors = tensors,
      .options = {.attention = AttentionKind::kPortable, .autocast_dtype = autocast},
      .part = part};
  const Description& layer = *arguments.description;
  TORCH_CHECK(layer.batch_first && layer.seeds == 0 && layer.blocks[0].attention() != nullptr &&
                  !layer.blocks[0].is_cross(),
              "tileformer: a layer on a cache must be batch first, start with self-attention, and "
              "drop nothing");
  arguments.extras[kCosines - kFirstMask] = cos, arguments.extras[kSines - kFirstMask] = sin;
  if (memory == nullptr) return arguments;
  TORCH_CHECK(memory->keys.dim() == 4, "tileformer: a memory's cached keys must have four axes");
  arguments.held_tokens = memory->keys.size(2);
  arguments.options.attention = memory->attention;
  arguments.options.true_keeps = memory->true_keeps;
  arguments.extras[mask_tag(kOfMemory, 0) - kFirstMask] = memory->padding;
  arguments.extras[mask_tag(kOfMemory, 1) - kFirstMask] = memory->general;
  return arguments;
}

struct HeadCounts {
  int64_t queries;
  int64_t keys;
  int64_t size;
};

HeadCounts head_counts(const Problem& problem, int block) {
  const Attention& attention = *problem.description->blocks[block].attention();
  return {attention.heads, attention.key_heads, problem.inner_widths.at(block) / attention.heads};
}

void give_memory(Call& call, const HeldMemory* memory) {
  Problem& problem = call.problem();
  for (int block = 0; block < problem.block_count(); ++block) {
    if (!problem.description->blocks[block].is_cross()) continue;
    TORCH_CHECK(memory != nullptr, "tileformer: cross-attention on a cache needs its keys");
    const HeadCounts heads = head_counts(problem, block);
    const ScalarType dtype = scalar_type(problem.branch_dtype());
    for (const int which : {0, 1}) {
      const Tensor& given = which == 0 ? memory->keys : memory->values;
      const char* name = which == 0 ? "the memory's cached keys" : "the memory's cached values";
      check_shape(given, name, {problem.batch, heads.keys, memory->keys.size(2), heads.size});
      check_device(given, name);
      Tensor held = given.scalar_type() == dtype ? given : given.to(dtype);
      if (held.stride(3) != 1 || !is_aligned(held)) held = dense(held);
      problem.held_strides.at(which) = {held.stride(0), held.stride(1), held.stride(2)};
      call.give(kHeldKeys + which, std::move(held), dtype);
    }
  }
}

void give_cache(Call& call, const CacheLayer& cache) {
  Problem& problem = call.problem();
  const HeadCounts heads = head_counts(problem, 0);
  const decode::RowFormat format = cache.format();
  const Tensor& keys = cache.keys;
  check_device(keys, "the cache");
  TORCH_CHECK_VALUE(keys.size(0) == problem.batch && keys.size(2) == heads.keys &&
                        decode::stored_size(heads.size) == format.head_size && heads.size % 8 == 0,
                    "tileformer: the cache has ", keys.size(0), " sequences with ", keys.size(2),
                    " heads, stored in rows of ", format.head_size, ", but the call has ",
                    problem.batch, " with ", heads.keys, " of ", heads.size,
                    ", which must be a multiple of 8");
  TORCH_CHECK(cache.values.sizes() == keys.sizes() && cache.values.strides() == keys.strides() &&
                  std::max(keys.size(1), problem.tokens() * heads.queries) <= decode::kLargestCount,
              "tileformer: a cache's keys and values must lie alike, and not be too many");
  const int64_t bytes = keys.element_size();
  problem.cache = {.format = format,
                   .dtype = kernel_dtype(cache.query_dtype(scalar_type(problem.branch_dtype()))),
                   .capacity = keys.size(1),
                   .strides = {bytes * keys.stride(0),
                               keys.size(1) > 1 ? bytes * keys.stride(1) : format.bytes(),
                               bytes * keys.stride(2)},
                   .rotates = cache.rotate,
                   .centres = cache.centres.has_value(),
                   .wraps = cache.wraps};
  call.give(kCacheKeys, keys, keys.scalar_type());
  call.give(kCacheValues, cache.values, keys.scalar_type());
  call.give(kLengths, cache.lengths, at::kInt);
  call.give(kArrivals, cache.arrivals, at::kInt);
  call.give(kCentres, or_absent(cache.centres), at::kFloat);
}

// These plans have a cache of their own, since a bias that grows brings a new one for each token.
Gradients run_cached(Call&& call, const Tensor& input, bool may_replay) {
  thread_local RecentlyUsed<Problem, Plan> plans(tuning::kCachedPlans);
  call.give(kInput, dense(input), input.scalar_type());
  const Problem& problem = call.problem();
  const Plan& plan = plans.get(problem, [&] { return plan_forward(problem, false); });
  return std::move(call).run(
      plan,
      may_replay && (problem.cache || plan.steps.size() >= tuning::kFewestStepsToReplayAPart));
}

Tensor no_output(const Tensor& input, const Problem& problem) {
  return allocate(input.sizes(), scalar_type(problem.stream_dtype()));
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> project_layer(const Tensor& input, std::string_view description,
                                                 const std::vector<Tensor>& tensors,
                                                 const MaybeTensor& cos, const MaybeTensor& sin,
                                                 MaybeDtype autocast) {
  const OpScope scope(input);
  const Arguments arguments =
      cached_arguments(Part::kBeforeAttention, description, tensors, cos, sin, nullptr, autocast);
  Call call(input, input.scalar_type(), arguments);
  const auto [queries, keys, size] = head_counts(call.problem(), 0);
  const int64_t row = (queries + 2 * keys) * size;
  const Tensor all = input.numel() == 0
                         ? allocate_rows(input, row, scalar_type(call.problem().branch_dtype()))
                         : run_cached(std::move(call), input, true)[kKeys];
  const auto heads = [&](int64_t first, int64_t count) {
    return view_of(all, {input.size(0), count, input.size(1), size},
                   {input.size(1) * row, size, row, 1}, first * size);
  };
  return {heads(0, queries), heads(queries, keys), heads(queries + keys, keys)};
}

Tensor finish_layer(const Tensor& input, std::string_view description,
                    const std::vector<Tensor>& tensors, const Tensor& context,
                    const HeldMemory* memory, MaybeDtype autocast) {
  const OpScope scope(input);
  const Arguments arguments =
      cached_arguments(Part::kAfterAttention, description, tensors, {}, {}, memory, autocast);
  Call call(input, input.scalar_type(), arguments);
  Problem& problem = call.problem();
  if (input.numel() == 0) return no_output(input, problem);
  TORCH_CHECK(context.dim() >= 3 && context.sizes().slice(0, 2) == input.sizes().slice(0, 2) &&
                  context.numel() == problem.tokens() * problem.inner_widths[0],
              "tileformer: attention gave a result of shape ", context.sizes(),
              " for an input of shape ", input.sizes());
  check_device(context, "attention's result");
  problem.context_dtype = dtype_of(context);
  call.give(kContext, dense(context), context.scalar_type());
  give_memory(call, memory);
  return run_cached(std::move(call), input, true)[kOutput];
}

Tensor step_layer(const Tensor& input, std::string_view description,
                  const std::vector<Tensor>& tensors, const MaybeTensor& cos,
                  const MaybeTensor& sin, const CacheLayer& cache, const MaybeTensor& bias,
                  const HeldMemory* memory, MaybeDtype autocast) {
  const OpScope scope(input);
  const Arguments arguments =
      cached_arguments(Part::kWhole, description, tensors, cos, sin, memory, autocast);
  Call call(input, input.scalar_type(), arguments);
  Problem& problem = call.problem();
  give_cache(call, cache);
  if (input.numel() == 0) return no_output(input, problem);
  give_memory(call, memory);
  if (bias) {
    const Tensor biases = resolved(*bias);
    problem.sides[kOwn].masks[1] =
        layout_of_bias(biases, {problem.batch, head_counts(problem, 0).queries, input.size(1)});
    call.give(mask_tag(kOwn, 1), biases, biases.scalar_type());
  }
  return run_cached(std::move(call), input, !bias)[kOutput];
}

}  // namespace tileformer::layer
