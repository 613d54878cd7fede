// From an NVFP4 checkpoint's projections to the packed weights that linear() and moe() take.
#pragma once

#include <cmath>
#include <falchion/falchion.hpp>
#include <string>
#include <vector>

#include "backend.hpp"
#include "safetensors.hpp"

namespace example {

namespace fc = falchion;

inline constexpr fc::Format kFormat = fc::Format::kNvfp4;

/// One nn.Linear, as it is stored.
struct Projection {
  const StoredTensor& codes;   ///< (N, K/2)
  const StoredTensor& scales;  ///< (N, K/16)
  float global_scale;          ///< that multiplies, as Falchion's does

  [[nodiscard]] fc::Dims shape() const { return {codes.shape[0], 2 * codes.shape[1]}; }
};

inline bool has_projection(const Checkpoint& checkpoint, const std::string& name) {
  return checkpoint.has(name + ".weight_scale");
}

/// The producers store the global scale in opposite ways, and nothing but its name tells which. The wrong way is not an
/// error: it gives results that are too large or too small by many powers of ten.
inline Projection read_projection(const Checkpoint& checkpoint, const std::string& name) {
  const bool divides = checkpoint.has(name + ".weight_global_scale");  // compressed-tensors, or else ModelOpt
  const std::vector<float> stored = checkpoint.floats(name + (divides ? ".weight_global_scale" : ".weight_scale_2"));
  if (stored.size() != 1 || !std::isnormal(stored[0]) || stored[0] < 0) {
    throw std::runtime_error(name + " does not have one positive global scale");
  }
  const Projection projection{checkpoint.at(name + (divides ? ".weight_packed" : ".weight"), "U8", 1),
                              checkpoint.at(name + ".weight_scale", "F8_E4M3", 1), divides ? 1 / stored[0] : stored[0]};
  if (projection.codes.shape.size() != 2 || projection.codes.bytes.empty() ||
      fc::Dims(projection.scales.shape) != fc::quantized_shapes(projection.shape(), kFormat).scale) {
    throw std::runtime_error(name + " is not a matrix with a scale for each 16 values");
  }
  return projection;
}

/// A matrix that is made of these, whose rows take turns. Gated activations want gate row i at 2i, and up row i next.
using Interleaved = std::vector<Projection>;

inline fc::Dims shape_of(const Interleaved& parts) {
  const fc::Dims one = parts[0].shape();
  return {one[0] * std::ssize(parts), one[1]};
}

/// Device memory for one unpacked matrix, through which each matrix of a weight passes in turn.
class Staging {
 public:
  Staging(Backend& backend, const fc::Dims& shape) : backend_(backend) {
    const auto allocate = [&](fc::DType dtype, const fc::Dims& sizes) {
      void* const data = backend.allocate(sizes.product() * fc::bytes_of(dtype));
      return fc::TensorSpan::contiguous(data, dtype, sizes, backend.device());
    };
    const fc::QuantizedShapes shapes = fc::quantized_shapes(shape, kFormat);
    codes_ = allocate(fc::DType::kUint8, shapes.data);
    scales_ = allocate(fc::DType::kUint8, shapes.scale);
    global_scales_ = allocate(fc::DType::kFloat32, {shape[0]});
  }

  /// Gate and up need not have the same global scale, so each row gets its own. That is exact, and costs no time.
  fc::QuantizedTensor upload(const Interleaved& parts) {
    fc::QuantizedTensor q{.data = codes_, .scale = scales_, .format = kFormat, .global_scale = global_scales_};
    for (const Projection& part : parts) {
      if (part.shape() != parts[0].shape() || shape_of(parts) != q.shape()) {
        throw std::runtime_error("gate and up, and all the experts, must have one shape");
      }
    }
    std::string codes;
    std::string scales;
    std::vector<float> global_scales;
    for (int64_t row = 0; row < parts[0].shape()[0]; ++row) {
      for (const Projection& part : parts) {
        codes += part.codes.bytes.substr(row * codes_.shape[1], codes_.shape[1]);
        scales += part.scales.bytes.substr(row * scales_.shape[1], scales_.shape[1]);
        global_scales.push_back(part.global_scale);
      }
    }
    backend_.upload(codes_.data, codes.data(), codes.size());
    backend_.upload(scales_.data, scales.data(), scales.size());
    backend_.upload(global_scales_.data, global_scales.data(), global_scales.size() * sizeof(float));
    return q;
  }

 private:
  Backend& backend_;
  fc::TensorSpan codes_;
  fc::TensorSpan scales_;
  fc::TensorSpan global_scales_;
};

/// An MLP's weight has one matrix, (N, K). That of a mixture has one for each expert, (G, N, K).
class Weight {
 public:
  Weight(std::vector<Interleaved> matrices, bool is_stack, fc::Device device) : matrices_(std::move(matrices)) {
    const fc::Dims one = shape_of(matrices_[0]);
    const fc::Dims shape = is_stack ? fc::Dims{std::ssize(matrices_), one[0], one[1]} : one;
    const fc::Dims rows = is_stack ? fc::Dims{shape[0], shape[1]} : fc::Dims{shape[0]};
    global_scales_ = fc::TensorSpan::contiguous(nullptr, fc::DType::kFloat32, rows, device);
    packed_ = fc::packed_weight(nullptr, shape, kFormat, device, global_scales_);
  }

  /// Until load() it has no memory, and serves for planning.
  [[nodiscard]] const fc::PackedWeight& packed() const { return packed_; }

  void load(Backend& backend) {
    Staging staging(backend, shape_of(matrices_[0]));
    packed_.buffer.data = backend.allocate(packed_.buffer.shape[0]);
    if (packed_.shape.size() == 2) {
      // The result points to the global scales that it was given, and every call reads them there. So those must stay
      // for as long as the weight does, though the codes and block scales may be freed.
      packed_ = fc::pack(staging.upload(matrices_[0]), packed_.buffer, backend.stream());
      return;
    }
    // A stack has global scales of its own, into which each expert's are copied. All of the staging may then be freed.
    global_scales_.data = backend.allocate(global_scales_.shape.product() * sizeof(float));
    packed_.global_scale = global_scales_;
    for (int64_t expert = 0; expert < packed_.shape[0]; ++expert) {
      fc::pack(staging.upload(matrices_[expert]), packed_, expert, backend.stream());
    }
  }

 private:
  std::vector<Interleaved> matrices_;
  fc::TensorSpan global_scales_;
  fc::PackedWeight packed_;
};

}  // namespace example
