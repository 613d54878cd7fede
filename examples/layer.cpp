// Runs the MLP and mixture-of-experts layers of an NVFP4 checkpoint as an engine would: plan, build, load, record, run.
// It does so on the CPU, and then on a GPU if there is one.
#include <algorithm>
#include <cmath>
#include <falchion/falchion.hpp>
#include <iostream>

#include "weights.hpp"

namespace {

namespace fc = falchion;
using example::Backend;
using example::Checkpoint;
using example::Weight;
using fc::DType;

constexpr int64_t kMostTokens = 256;  // that a request may have
constexpr int64_t kTokens = 5;        // that this one has
constexpr int64_t kTopK = 2;

/// The layer's experts, or else the layer itself.
std::vector<std::string> mlps_in(const Checkpoint& checkpoint, const std::string& layer) {
  std::vector<std::string> names;
  const auto next = [&] { return layer + ".experts." + std::to_string(names.size()); };
  while (example::has_projection(checkpoint, next() + ".gate_proj")) names.push_back(next());
  if (names.empty() && !example::has_projection(checkpoint, layer + ".gate_proj")) {
    throw std::runtime_error("the checkpoint has no quantized " + layer + ".gate_proj or " + next() + ".gate_proj");
  }
  return names.empty() ? std::vector{layer} : names;
}

Weight read_weight(const Checkpoint& checkpoint, const std::string& layer, std::initializer_list<const char*> parts,
                   fc::Device device) {
  const std::vector<std::string> mlps = mlps_in(checkpoint, layer);
  std::vector<example::Interleaved> matrices(mlps.size());
  for (size_t i = 0; i < mlps.size(); ++i) {
    for (const char* part : parts) matrices[i].push_back(example::read_projection(checkpoint, mlps[i] + part));
  }
  return {std::move(matrices), mlps[0] != layer, device};
}

class Layer {
 public:
  /// Allocates nothing. Every tensor is described for the most tokens, with no data.
  Layer(const Checkpoint& checkpoint, const std::string& name, fc::Device device)
      : gate_up_(read_weight(checkpoint, name, {".gate_proj", ".up_proj"}, device)),
        down_(read_weight(checkpoint, name, {".down_proj"}, device)) {
    const auto described = [&](DType dtype, int64_t width) {
      return fc::TensorSpan::contiguous(nullptr, dtype, {kMostTokens, width}, device);
    };
    x_ = y_ = described(DType::kBFloat16, gate_up_.packed().shape.back());
    hidden_ = described(DType::kBFloat16, down_.packed().shape.back());
    ids_ = described(DType::kInt32, kTopK);
    shares_ = described(DType::kFloat32, kTopK);
  }

  /// 0 for an MLP.
  [[nodiscard]] int64_t experts() const { return down_.packed().shape.size() == 3 ? down_.packed().shape[0] : 0; }

  /// Adds the layer's kernels, and returns the workspace that is enough for any request.
  int64_t plan(fc::KernelSet& kernels) const {
    const fc::PackedWeight& gate_up = gate_up_.packed();
    const fc::PackedWeight& down = down_.packed();
    if (experts() > 0) {
      kernels.moe(x_, gate_up, down, ids_, shares_, y_);
      return fc::max_moe_workspace_bytes(x_, gate_up, down, ids_, shares_, y_);
    }
    const fc::LinearOptions gated{.activation = fc::Activation::kSwiglu};
    kernels.linear(x_, gate_up, hidden_, gated);
    kernels.linear(hidden_, down, y_);
    return std::max(fc::max_linear_workspace_bytes(x_, gate_up, hidden_, gated),
                    fc::max_linear_workspace_bytes(hidden_, down, y_));
  }

  void load(Backend& backend) {
    gate_up_.load(backend);
    down_.load(backend);
    for (fc::TensorSpan* tensor : {&x_, &y_, &hidden_, &ids_, &shares_}) {
      tensor->data = backend.allocate(tensor->shape.product() * fc::bytes_of(tensor->dtype));
    }
  }

  /// Queues the layer for the first tokens. It allocates nothing and never waits, so a graph can record it.
  void run(int64_t tokens, const fc::TensorSpan& workspace, fc::Stream stream) const {
    const auto first = [&](fc::TensorSpan tensor) {
      tensor.shape[0] = tokens;
      return tensor;
    };
    if (experts() > 0) {
      return fc::moe(first(x_), gate_up_.packed(), down_.packed(), first(ids_), first(shares_), first(y_),
                     {.workspace = workspace}, stream);
    }
    fc::linear(first(x_), gate_up_.packed(), first(hidden_),
               {.workspace = workspace, .activation = fc::Activation::kSwiglu}, stream);
    fc::linear(first(hidden_), down_.packed(), first(y_), {.workspace = workspace}, stream);
  }

  /// In place of attention and a router: a fixed pattern, and experts t and t + 1 for token t.
  void write_request(Backend& backend) const {
    std::vector<fc::BFloat16> x(kTokens * x_.shape[1]);
    for (size_t i = 0; i < x.size(); ++i) x[i] = fc::BFloat16(float(i * 7 % 17) / 4 - 2);
    std::vector<int32_t> ids(kTokens * kTopK);
    std::vector<float> shares(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      ids[i] = int32_t((i / kTopK + i % kTopK) % std::max<int64_t>(experts(), 1));
      shares[i] = i % kTopK == 0 ? 0.75F : 0.25F;
    }
    backend.upload(x_.data, x.data(), x.size() * sizeof(x[0]));
    backend.upload(ids_.data, ids.data(), ids.size() * sizeof(ids[0]));
    backend.upload(shares_.data, shares.data(), shares.size() * sizeof(shares[0]));
  }

  std::vector<float> read_result(Backend& backend) const {
    std::vector<fc::BFloat16> y(kTokens * y_.shape[1]);
    backend.download(y.data(), y_.data, y.size() * sizeof(y[0]));
    return {y.begin(), y.end()};
  }

 private:
  Weight gate_up_;
  Weight down_;
  fc::TensorSpan x_, y_, hidden_, ids_, shares_;
};

using Results = std::vector<std::vector<float>>;

Results serve(Backend& backend, const Checkpoint& checkpoint, const std::vector<std::string>& names) {
  // Before any memory exists. Layers run one after another, so they share one workspace.
  std::vector<Layer> layers;
  fc::KernelSet kernels(backend.device());
  int64_t bytes = 0;
  for (const std::string& name : names) {
    bytes = std::max(bytes, layers.emplace_back(checkpoint, name, backend.device()).plan(kernels));
  }
  std::cout << backend.device() << ": " << kernels.names().size() << " kernels, and a workspace of " << bytes
            << " bytes for up to " << kMostTokens << " tokens\n";
  kernels.build();

  const auto workspace = fc::TensorSpan::contiguous(backend.allocate(bytes), DType::kUint8, {bytes}, backend.device());
  for (Layer& layer : layers) layer.load(backend);
  const Backend::Work step = backend.record([&] {
    for (const Layer& layer : layers) layer.run(kTokens, workspace, backend.stream());
  });

  // For each request of that size.
  for (const Layer& layer : layers) layer.write_request(backend);
  step();
  Results results;
  for (const Layer& layer : layers) results.push_back(layer.read_result(backend));
  return results;
}

/// Prints a result's start and, if there is a reference, its relative error. BF16's roundings explain up to 1%.
bool report(fc::Device device, const std::string& name, const std::vector<float>& y, const std::vector<float>& right) {
  std::cout << device << ": " << name << ": y[0] = " << y[0];
  double squared_error = 0;
  double squared_norm = 0;
  for (size_t i = 0; i < right.size(); ++i) {
    squared_error += std::pow(y.at(i) - right[i], 2);
    squared_norm += std::pow(right[i], 2);
  }
  if (!right.empty()) std::cout << ", off by " << 100 * std::sqrt(squared_error / squared_norm) << '%';
  std::cout << '\n';
  return squared_error <= 1e-4 * squared_norm;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: layer CHECKPOINT LAYER...\n"
                 "  CHECKPOINT  a .safetensors file in NVFP4, or a folder of them\n"
                 "  LAYER       an MLP or a mixture of experts in it, such as model.layers.0.mlp\n";
    return 2;
  }
  const Checkpoint checkpoint(arguments[1]);
  const std::vector<std::string> names(arguments + 2, arguments + count);
  std::cout.precision(2);
  bool right = true;

  Backend cpu;
  const Results on_cpu = serve(cpu, checkpoint, names);
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string answer = names[i] + ".example_result";  // which the tiny checkpoints hold
    right &= report(cpu.device(), names[i], on_cpu[i],
                    checkpoint.has(answer) ? checkpoint.floats(answer) : std::vector<float>());
  }

  if (const auto reason = fc::why_unsupported(fc::Device::cuda(0))) {
    std::cout << "no GPU is used: " << *reason << '\n';
  } else {
    example::GpuBackend gpu;
    const Results on_gpu = serve(gpu, checkpoint, names);
    for (size_t i = 0; i < names.size(); ++i) right &= report(gpu.device(), names[i], on_gpu[i], on_cpu[i]);
  }
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
