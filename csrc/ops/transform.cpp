#include "ops/transform.h"

#include "kernels/transform/transform.h"

namespace tileformer {
namespace {

HeadLayout layout_of(const Tensor& by_head, bool batch_first) {
  HeadLayout layout{.batch = by_head.size(1),
                    .length = by_head.size(3),
                    .parts = by_head.size(0),
                    .heads = by_head.size(2),
                    .head_size = by_head.size(4)};
  const int64_t width = layout.parts * layout.heads * layout.head_size;
  layout.batch_stride = batch_first ? layout.length * width : width;
  layout.position_stride = batch_first ? width : layout.batch * width;
  return layout;
}

}  // namespace

Tensor to_heads(const Tensor& by_token, int64_t heads, int64_t parts, const MaybeTensor& bias,
                bool batch_first) {
  const OpScope scope(by_token);
  const Tensor source = dense(by_token);
  const Tensor addend = dense(bias);
  check_device(addend, "bias");
  check_shape(addend, "bias", {source.size(2)});
  check_dtype(addend, "bias", source.scalar_type());
  Tensor by_head = allocate({parts, source.size(batch_first ? 0 : 1), heads,
                             source.size(batch_first ? 1 : 0), source.size(2) / (parts * heads)},
                            source.scalar_type());
  const DType dtype = dtype_of(source);
  launch_transform_0213({layout_of(by_head, batch_first), dtype, address(source, dtype),
                         address(by_head, dtype), address(addend, dtype)},
                        current_stream());
  return by_head;
}

Tensor to_tokens(const Tensor& by_head, bool batch_first) {
  const OpScope scope(by_head);
  const Tensor source = dense(by_head);
  const HeadLayout layout = layout_of(source, batch_first);
  Tensor by_token = allocate(
      {batch_first ? layout.batch : layout.length, batch_first ? layout.length : layout.batch,
       layout.parts * layout.heads * layout.head_size},
      source.scalar_type());
  const DType dtype = dtype_of(source);
  launch_transform4d_0213({layout, dtype, address(source, dtype), address(by_token, dtype)},
                          current_stream());
  return by_token;
}

}  // namespace tileformer
