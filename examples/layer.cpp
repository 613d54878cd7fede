// RMSNorm into an NVFP4 layer: on the CPU, and then on a GPU if there is one.
#include <falchion/falchion.hpp>
#include <iostream>
#include <vector>

#include "memory.hpp"

namespace {

namespace fc = falchion;
using fc::DType;

template <class Memory>
void run_layer() {
  constexpr int64_t kM = 4;
  constexpr int64_t kN = 256;
  constexpr int64_t kK = 128;

  Memory memory;
  const auto empty = [&](DType dtype, const fc::Dims& shape) {
    void* const data = memory.allocate(shape.product() * fc::bytes_of(dtype));
    return fc::TensorSpan::contiguous(data, dtype, shape, Memory::kDevice);
  };
  const auto filled = [&](const fc::Dims& shape, float value) {
    const std::vector<fc::BFloat16> values(shape.product(), fc::BFloat16(value));
    const fc::TensorSpan tensor = empty(DType::kBFloat16, shape);
    Memory::upload(tensor.data, values.data(), values.size() * sizeof(fc::BFloat16));
    return tensor;
  };

  // Once: quantize the weight, and pack it.
  const fc::TensorSpan weight = filled({kN, kK}, 0.75F);
  const fc::QuantizedShapes shapes = fc::quantized_shapes(weight.shape, fc::Format::kNvfp4);
  const fc::QuantizedTensor q{.data = empty(DType::kUint8, shapes.data),
                              .scale = empty(DType::kUint8, shapes.scale),
                              .format = fc::Format::kNvfp4,
                              .global_scale = empty(DType::kFloat32, {})};
  fc::quantize(weight, q);
  const fc::PackedWeight w = fc::pack(q, empty(DType::kUint8, {fc::packed_bytes(q.shape(), q.format)}));

  // For every batch. The norm makes ones of x, so each result is 128 * 0.75.
  const fc::TensorSpan x = filled({kM, kK}, 2.0F);
  const fc::TensorSpan y = empty(DType::kBFloat16, {kM, kN});
  fc::rms_norm(x, x);
  fc::linear(x, w, y);

  fc::BFloat16 first(0.0F);
  Memory::download(&first, y.data, sizeof(first));
  std::cout << y.device << ": y[0] = " << float(first) << '\n';
}

}  // namespace

int main() try {
  run_layer<example::HostMemory>();
  if (example::GpuMemory::available()) {
    run_layer<example::GpuMemory>();
  } else {
    std::cout << "no GPU was found\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
