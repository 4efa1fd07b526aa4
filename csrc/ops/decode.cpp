#include "ops/decode.h"

#include <algorithm>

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

decode::RowTransfer transfer(const Tensor& source, ScalarType from, const Tensor& target,
                             ScalarType to) {
  if (!source.defined()) return {};
  return {rows_of(source, from), rows_of(target, to), source.size(2)};
}

RowFormat format_of(const Tensor& elements, int groups) {
  return {static_cast<int>(elements.size(3)), groups};
}

}  // namespace

Tensor quantize_kv(const Tensor& input, int groups) {
  const OpScope scope(input);
  const Tensor source = readable_source(input);
  const RowFormat format = format_of(input, groups);
  Tensor rows = allocate_rows(input, format.bytes(), at::kByte);
  decode::launch_append({.batch = input.size(0),
                         .tokens = input.size(1),
                         .format = format,
                         .source_dtype = dtype_of(input),
                         .keys = transfer(source, input.scalar_type(), rows, at::kByte),
                         .capacity = input.size(1)},
                        current_stream());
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
  decode::AttentionParams params{
      .problem = {.batch = static_cast<int>(keys.size(0)),
                  .capacity = static_cast<int>(keys.size(1)),
                  .kv_heads = static_cast<int>(keys.size(2)),
                  .head_ratio = static_cast<int>(queries.size(2) / keys.size(2)),
                  .new_tokens = static_cast<int>(queries.size(1)),
                  .heads_interleaved = keys.stride(2) < keys.stride(1)},
      .format = format,
      .dtype = dtype_of(queries),
      .scale = static_cast<float>(scale),
      .queries = address(dense_queries, dtype),
      .keys = rows_of(keys, stored_dtype(groups, dtype)),
      .values = rows_of(values, stored_dtype(groups, dtype)),
      .lengths = pointer_to<int>(dense_lengths),
      .output = address(output, dtype)};
  const decode::Plan plan = decode::plan_attention(params);
  const Tensor scratch = allocate({decode::scratch_floats(params, plan)}, at::kFloat);
  params.scratch = pointer_to<float>(scratch);
  decode::launch_attention(params, plan, current_stream());
  return output;
}

MaybeTensor append_kv(const CacheLayer& cache, const MaybeTensor& queries, const Tensor& keys,
                      const Tensor& values, const MaybeTensor& counts, ScalarType dtype) {
  const OpScope scope(keys);
  const Tensor key_source = readable_source(keys), value_source = readable_source(values);
  const Tensor query_source = queries ? readable_source(*queries) : Tensor();
  const Tensor query_target = queries ? allocate(queries->sizes(), dtype) : Tensor();
  const Tensor dense_counts = dense(counts);
  const ScalarType given = keys.scalar_type(), stored = stored_dtype(cache.groups, dtype);
  decode::launch_append({.batch = keys.size(0),
                         .tokens = keys.size(1),
                         .format = format_of(keys, cache.groups),
                         .source_dtype = dtype_of(keys),
                         .target_dtype = kernel_dtype(dtype),
                         .keys = transfer(key_source, given, cache.keys, stored),
                         .values = transfer(value_source, given, cache.values, stored),
                         .queries = transfer(query_source, given, query_target, dtype),
                         .rotate = cache.rotate,
                         .centres = pointer_to<float>(cache.centres.value_or(Tensor())),
                         .lengths = pointer_to<int>(cache.lengths),
                         .capacity = cache.keys.size(1),
                         .counts = pointer_to<int>(dense_counts),
                         .arrivals = pointer_to<unsigned, int>(cache.arrivals)},
                        current_stream());
  return queries ? MaybeTensor(query_target) : std::nullopt;
}

}  // namespace tileformer
