// RMSNorm into an NVFP4 layer, on the CPU. For a GPU, give the spans device pointers and Device::cuda(), and pass a
// stream as each call's last argument.
#include <falchion/falchion.hpp>
#include <iostream>
#include <vector>

namespace fc = falchion;
using fc::DType;
using fc::TensorSpan;

int main() try {
  constexpr int64_t kM = 4;
  constexpr int64_t kN = 256;
  constexpr int64_t kK = 128;
  const std::vector<float> weight(kN * kK, 0.75F);
  std::vector<fc::BFloat16> x(kM * kK, fc::BFloat16(2.0F));
  std::vector<fc::BFloat16> y(kM * kN);

  // Once: quantize the weight, and pack it.
  const fc::QuantizedShapes shapes = fc::quantized_shapes({kN, kK}, fc::Format::kNvfp4);
  std::vector<uint8_t> codes(shapes.data.product());
  std::vector<uint8_t> scales(shapes.scale.product());
  float global_scale = 0;
  const fc::QuantizedTensor q{.data = TensorSpan::contiguous(codes.data(), DType::kUint8, shapes.data),
                              .scale = TensorSpan::contiguous(scales.data(), DType::kUint8, shapes.scale),
                              .format = fc::Format::kNvfp4,
                              .global_scale = TensorSpan::contiguous(&global_scale, DType::kFloat32, {})};
  fc::quantize(TensorSpan::contiguous(weight.data(), DType::kFloat32, {kN, kK}), q);

  const int64_t bytes = fc::packed_bytes(q.shape(), q.format);
  std::vector<uint8_t> buffer(bytes);
  const fc::PackedWeight w = fc::pack(q, TensorSpan::contiguous(buffer.data(), DType::kUint8, {bytes}));

  // For every batch.
  const auto input = TensorSpan::contiguous(x.data(), DType::kBFloat16, {kM, kK});
  fc::rms_norm(input, input);
  fc::linear(input, w, TensorSpan::contiguous(y.data(), DType::kBFloat16, {kM, kN}));
  std::cout << "y[0] = " << float(y[0]) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
