// Act-order: a product whose weight has an order of columns is a gather of the tokens, and then an ordinary product.
#pragma once

#include "common/params/column_order.hpp"
#include "core/gemm.hpp"
#include "core/strides.hpp"

namespace falchion::detail {

struct GatheredProduct {
  GatherParams gather;
  GemmProblem product;

  /// The gathered tokens lie at `tokens`, in bytes_for() bytes.
  GatheredProduct(const GemmProblem& p, uint8_t* tokens) : gather{}, product(p) {
    const PackedLayout layout = p.b.packed_layout();
    const Rows& from = p.a.data;
    product.a.data = padded_rows(from.count, from.width, from.dtype);
    product.a.data.data = tokens;
    gather = {.from = from,
              .to = product.a.data,
              .orders = p.b.data.data + layout.column_order_offset(),
              .matrix_stride = p.b.matrices == 1 ? 0 : layout.bytes(),
              .matrix_rows = p.m(),
              .groups = p.groups.value_or(GroupOffsets{}),
              .staged = has_aligned_rows(from, 16) && from.width * bytes_of(from.dtype) % 16 == 0 &&
                        from.width * bytes_of(from.dtype) <= GatherParams::kMostStagedBytes};
  }

  static int64_t bytes_for(const GemmProblem& p) { return p.a.data.count * padded_pitch(p.k(), p.a.data.dtype); }
};

}  // namespace falchion::detail
