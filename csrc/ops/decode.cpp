#include "ops/decode.h"

#include <algorithm>

#include "kernels/decode/append.h"
#include "kernels/decode/decode.h"

namespace tileformer {
namespace {

using decode::RowFormat;
using decode::Rows;

// An axis of one element may have any stride, so it is given the row's length.
Rows rows_of(const Tensor& tensor) {
  const auto stride = [&](int axis) {
    return tensor.element_size() * (tensor.size(axis) > 1 ? tensor.stride(axis) : tensor.size(3));
  };
  return {static_cast<char*>(tensor.data_ptr()), stride(0), stride(1), stride(2)};
}

bool rows_aligned(const Tensor& tensor, int alignment) {
  const Rows rows = rows_of(tensor);
  const int64_t bits = reinterpret_cast<intptr_t>(rows.data) | rows.batch_stride |
                       rows.token_stride | rows.head_stride;
  return tensor.stride(3) == 1 && !tensor.is_neg() && bits % alignment == 0;
}

// Slices and transposes are read where they lie.
Tensor readable_source(const Tensor& tensor) {
  return rows_aligned(tensor, kVectorBytes) ? tensor : dense(tensor);
}

Tensor readable_cache(const Tensor& cache, RowFormat format) {
  const int64_t stride = rows_of(cache).token_stride;
  const bool in_place = rows_aligned(cache, format.alignment()) && stride >= format.bytes() &&
                        stride <= decode::kLargestTokenStride;
  return in_place ? cache
                  : cache.transpose(1, 2).clone(at::MemoryFormat::Contiguous).transpose(1, 2);
}

decode::RowTransfer transfer(const Tensor& source, const Tensor& target) {
  if (!source.defined()) return {};
  return {rows_of(source), rows_of(target), source.size(2)};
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
                         .keys = transfer(source, rows),
                         .capacity = input.size(1)},
                        current_stream());
  return rows;
}

Tensor dequantize_kv(const Tensor& rows, int head_size, int groups, ScalarType dtype) {
  const OpScope scope(rows);
  const Tensor source = dense(rows);
  Tensor output = allocate_rows(rows, head_size, dtype);
  decode::launch_dequantize(
      {row_count(rows), {head_size, groups}, dtype_of(output), address(source), address(output)},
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
  const Tensor dense_queries = dense(queries), dense_lengths = lengths.contiguous();
  const Tensor keys = readable_cache(key_cache, format);
  const Tensor values = readable_cache(value_cache, format);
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
      .queries = address(dense_queries),
      .keys = rows_of(keys),
      .values = rows_of(values),
      .lengths = dense_lengths.const_data_ptr<int>(),
      .output = address(output)};
  const decode::Plan plan = decode::plan_attention(params);
  const Tensor scratch = allocate({decode::scratch_floats(params, plan)}, at::kFloat);
  params.scratch = scratch.data_ptr<float>();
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
  decode::launch_append(
      {.batch = keys.size(0),
       .tokens = keys.size(1),
       .format = format_of(keys, cache.groups),
       .source_dtype = dtype_of(keys),
       .target_dtype = kernel_dtype(dtype),
       .keys = transfer(key_source, cache.keys),
       .values = transfer(value_source, cache.values),
       .queries = transfer(query_source, query_target),
       .rotate = cache.rotate,
       .centres = cache.centres ? cache.centres->const_data_ptr<float>() : nullptr,
       .lengths = cache.lengths.data_ptr<int>(),
       .capacity = cache.keys.size(1),
       .counts = static_cast<const int*>(address(dense_counts)),
       .arrivals = static_cast<unsigned*>(address(cache.arrivals))},
      current_stream());
  return queries ? MaybeTensor(query_target) : std::nullopt;
}

}  // namespace tileformer
