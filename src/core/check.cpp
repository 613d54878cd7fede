#include "core/check.hpp"

#include "core/strides.hpp"

namespace falchion::detail {

void Check::readable(Argument argument, Argument first) const {
  const auto& [name, tensor] = argument;
  value(tensor.device == first.tensor.device, name, " is on ", tensor.device, " but ", first.name, " is on ",
        first.tensor.device);
  value(tensor.strides.size() == tensor.shape.size(), name, " has shape ", tensor.shape, " but strides ",
        tensor.strides);
  for (const int64_t size : tensor.shape) value(size >= 0, name, " has a negative size in its shape ", tensor.shape);
  if (tensor.shape.product() == 0) return;
  value(tensor.data != nullptr, name, " has shape ", tensor.shape, " but no data");
  value(is_aligned(tensor.data, bytes_of(tensor.dtype)), name, " does not start on a multiple of its element size, ",
        bytes_of(tensor.dtype), " bytes");
}

void Check::writable(Argument argument, Argument first) const {
  readable(argument, first);
  value(!may_overlap_itself(argument.tensor), argument.name, " is written to, but its strides ",
        argument.tensor.strides, " make elements of its shape ", argument.tensor.shape, " share memory");
}

void Check::floating(Argument argument) const {
  const DType dtype = argument.tensor.dtype;
  type(is_floating(dtype), argument.name, " must be float32, float16 or bfloat16, but is ", dtype);
}

void Check::shape(Argument argument, const Dims& expected) const {
  value(argument.tensor.shape == expected, argument.name, " must have shape ", expected, ", but has ",
        argument.tensor.shape);
}

void Check::contiguous(Argument argument) const {
  value(is_contiguous(argument.tensor), argument.name, " must be contiguous, but has shape ", argument.tensor.shape,
        " and strides ", argument.tensor.strides);
}

void Check::disjoint(Argument written, Argument other) const {
  value(!may_overlap(written.tensor, other.tensor), written.name, " is written to, but overlaps ", other.name,
        " in memory");
}

}  // namespace falchion::detail
