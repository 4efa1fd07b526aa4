#include "ops/decode.h"

#include <algorithm>

#include "common/launch.h"
#include "kernels/decode/append.h"
#include "kernels/decode/decode.h"

namespace tileformer {
namespace {

using decode::RowFormat;
using decode::Rows;

// In bytes. An axis of one element may have any stride, so it is given the row's length.
int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.element_size() * (tensor.size(axis) > 1 ? tensor.stride(axis) : tensor.size(3));
}

Rows rows_of(const Tensor& tensor, ScalarType dtype) {
  return {static_cast<char*>(address(tensor, dtype)), stride_of(tensor, 0), stride_of(tensor, 1),
          stride_of(tensor, 2)};
}

bool rows_aligned(const Tensor& tensor, int alignment) {
  const int64_t strides = stride_of(tensor, 0) | stride_of(tensor, 1) | stride_of(tensor, 2);
  return tensor.stride(3) == 1 && is_aligned(tensor, alignment) && strides % alignment == 0;
}

// Of a cache's rows, which without groups are 16-bit elements.
ScalarType stored_dtype(int groups, ScalarType elements) {
  return groups > 0 ? at::kByte : elements;
}

// Slices and transposes are read where they lie.
Tensor readable_source(const Tensor& tensor) {
  return rows_aligned(tensor, kVectorBytes) ? tensor : dense(tensor);
}

Tensor readable_cache(const Tensor& cache, RowFormat format) {
  const int64_t stride = stride_of(cache, 1);
  const bool in_place = rows_aligned(cache, format.alignment()) && stride >= format.bytes() &&
                        stride <= decode::kLargestTokenStride;
  return in_place ? cache
                  : cache.transpose(1, 2).clone(at::MemoryFormat::Contiguous).transpose(1, 2);
}

RowFormat format_of(const Tensor& elements, int groups) {
  return {static_cast<int>(elements.size(3)), groups};
}

// An absent source has no heads.
void add_heads(decode::AppendParams& params, decode::HeadKind kind, const Tensor& source,
               const Tensor& target, ScalarType to) {
  if (!source.defined()) return;
  params.sources[kind] = rows_of(source, scalar_type(params.source_dtype));
  params.cache.targets[kind] = rows_of(target, to);
  params.cache.heads[kind] = static_cast<int>(source.size(2));
}

// `options` has what plain attention lacks.
Tensor attend_to_rows(const Tensor& queries, const Tensor& key_cache, const Tensor& value_cache,
                      const Tensor& lengths, int groups, const decode::AttentionParams& options) {
  Tensor output = allocate(queries.sizes(), queries.scalar_type());
  if (output.numel() == 0) return output;
  const int64_t query_rows = queries.size(1) * queries.size(2);
  TORCH_CHECK_VALUE(
      std::max({queries.size(0), key_cache.size(1), query_rows}) <= decode::kLargestCount,
      "tileformer: decode attention takes at most ", decode::kLargestCount,
      " sequences, cached tokens, and new tokens times heads");
  const RowFormat format = format_of(queries, groups);
  const Tensor dense_queries = dense(queries), dense_lengths = resolved(lengths).contiguous();
  const Tensor keys = readable_cache(key_cache, format);
  const Tensor values = readable_cache(value_cache, format);
  const ScalarType dtype = queries.scalar_type();
  decode::AttentionParams params = options;
  params.problem = {.batch = static_cast<int>(keys.size(0)),
                    .capacity = static_cast<int>(keys.size(1)),
                    .kv_heads = static_cast<int>(keys.size(2)),
                    .head_ratio = static_cast<int>(queries.size(2) / keys.size(2)),
                    .new_tokens = static_cast<int>(queries.size(1)),
                    .heads_interleaved = keys.stride(2) < keys.stride(1),
                    .window = options.problem.window,
                    .wraps = options.problem.wraps};
  params.format = format;
  params.dtype = params.output_dtype = dtype_of(queries);
  params.queries = address(dense_queries, dtype);
  params.keys = rows_of(keys, stored_dtype(groups, dtype));
  params.values = rows_of(values, stored_dtype(groups, dtype));
  params.lengths = pointer_to<int>(dense_lengths);
  params.output = address(output, dtype);
  params.output_size = format.head_size;
  const decode::Plan plan =
      decode::plan_attention(params, {multiprocessor_count(), decode::resident_blocks(params)});
  const Tensor scratch = allocate({decode::scratch_floats(params, plan)}, at::kFloat);
  params.scratch = pointer_to<float>(scratch);
  decode::launch_attention(params, plan, current_stream());
  return output;
}

// `queries` is dense.
Tensor centre_shifts(const CacheLayer& cache, const Tensor& centres, const Tensor& queries) {
  Tensor shifts = allocate_rows(queries, 1, at::kFloat);
  const decode::CacheWrite rows{
      .format = cache.format(),
      .dtype = dtype_of(queries),
      .targets = {rows_of(queries, queries.scalar_type())},
      .heads = {static_cast<int>(queries.size(2)), static_cast<int>(cache.keys.size(2))},
      .rotate = cache.rotate,
      .centres = pointer_to<float>(centres)};
  decode::launch_shifts({rows, queries.size(0), queries.size(1), pointer_to<float>(shifts)},
                        current_stream());
  return shifts;
}

}  // namespace

RowFormat CacheLayer::format() const {
  const int row = static_cast<int>(keys.size(3));
  return {groups == 0 ? row : 2 * (row - decode::kHeaderBytes * groups), groups};
}

ScalarType CacheLayer::query_dtype(ScalarType given) const {
  if (groups == 0) return keys.scalar_type();
  return given == at::kHalf ? given : at::kBFloat16;
}

Tensor quantize_kv(const Tensor& input, int groups) {
  const OpScope scope(input);
  const Tensor source = readable_source(input);
  const RowFormat format = format_of(input, groups);
  Tensor rows = allocate_rows(input, format.bytes(), at::kByte);
  decode::AppendParams params{
      {format}, input.size(0), input.size(1), dtype_of(input), format.head_size};
  add_heads(params, decode::kKeys, source, rows, at::kByte);
  decode::launch_append(params, current_stream());
  return rows;
}

Tensor dequantize_kv(const Tensor& rows, int head_size, int groups, ScalarType dtype) {
  const OpScope scope(rows);
  const Tensor source = dense(rows);
  Tensor output = allocate_rows(rows, head_size, dtype);
  decode::launch_dequantize({row_count(rows),
                             {head_size, groups},
                             dtype_of(output),
                             address(source, at::kByte),
                             address(output, dtype)},
                            current_stream());
  return output;
}

Tensor decode_attention(const Tensor& queries, const Tensor& key_cache, const Tensor& value_cache,
                        const Tensor& lengths, int groups, double scale) {
  const OpScope scope(queries);
  return attend_to_rows(queries, key_cache, value_cache, lengths, groups,
                        {.scale = static_cast<float>(scale)});
}

MaybeTensor append_kv(const CacheLayer& cache, const MaybeTensor& queries, const Tensor& keys,
                      const Tensor& values, const MaybeTensor& counts, ScalarType dtype) {
  const OpScope scope(keys);
  const Tensor key_source = readable_source(keys), value_source = readable_source(values);
  const Tensor query_source = queries ? readable_source(*queries) : Tensor();
  const Tensor query_target = queries ? allocate(queries->sizes(), dtype) : Tensor();
  const Tensor dense_counts = dense(counts);
  decode::AppendParams params{.cache = {.format = format_of(keys, cache.groups),
                                        .dtype = kernel_dtype(dtype),
                                        .rotate = cache.rotate,
                                        .centres = pointer_to<float>(or_absent(cache.centres)),
                                        .lengths = pointer_to<int>(cache.lengths),
                                        .capacity = cache.keys.size(1),
                                        .wraps = cache.wraps,
                                        .arrivals = pointer_to<unsigned, int>(cache.arrivals)},
                              .batch = keys.size(0),
                              .tokens = keys.size(1),
                              .source_dtype = dtype_of(keys),
                              .source_size = static_cast<int>(keys.size(3)),
                              .counts = pointer_to<int>(dense_counts)};
  add_heads(params, decode::kQueries, query_source, query_target, dtype);
  add_heads(params, decode::kKeys, key_source, cache.keys, stored_dtype(cache.groups, dtype));
  add_heads(params, decode::kValues, value_source, cache.values, stored_dtype(cache.groups, dtype));
  decode::launch_append(params, current_stream());
  return maybe(query_target);
}

Tensor attend_cache(const CacheLayer& cache, const Tensor& queries, double scale, int64_t window,
                    double softcap, const MaybeTensor& sinks, const MaybeTensor& bias) {
  const OpScope scope(queries);
  const Tensor dense_queries = dense(queries), dense_sinks = dense(sinks);
  const Tensor biases = bias ? resolved(*bias) : Tensor();
  const Tensor shifts = cache.centres && (softcap > 0 || sinks)
                            ? centre_shifts(cache, *cache.centres, dense_queries)
                            : Tensor();
  decode::AttentionParams options{.problem = {.wraps = cache.wraps},
                                  .scale = static_cast<float>(scale),
                                  .shifts = pointer_to<float>(shifts),
                                  .softcap = static_cast<float>(softcap)};
  if (window > 0 && window < decode::kLargestCount)
    options.problem.window = static_cast<int>(window);
  if (sinks) {
    check_shape(dense_sinks, "sinks", {queries.size(2)});
    check_device(dense_sinks, "sinks");
    options.sinks = {address(dense_sinks, dense_sinks.scalar_type()), dtype_of(dense_sinks)};
  }
  if (bias) {
    const auto [kind, strides, sizes] =
        layout_of_bias(biases, {queries.size(0), queries.size(2), queries.size(1)});
    options.bias = {{address(biases, biases.scalar_type()), dtype_of(biases)},
                    {strides[0], strides[1], strides[2], strides[3]},
                    static_cast<int>(sizes[3])};
  }
  return attend_to_rows(dense_queries, cache.keys, cache.values, cache.lengths, cache.groups,
                        options);
}

layer::MaskLayout layout_of_bias(const Tensor& bias, const std::array<int64_t, 3>& sizes) {
  TORCH_CHECK(bias.dim() == 4 && bias.is_floating_point() && bias.size(3) <= decode::kLargestCount,
              "tileformer: a bias on a cache's scores must be floating point, with four axes");
  return layout_of_mask(bias, {sizes[0], sizes[1], sizes[2], bias.size(3)}, false);
}

}  // namespace tileformer
