// The kernels that calls need, and their way into a cache folder. Nothing here touches a tensor's memory or a GPU.
//
// A function that lists kernels takes the target and then a call's arguments. Its answer holds for any number of rows.
#include "api/kernels.hpp"
#include "ffi/arguments.hpp"

namespace falchion::detail::ffi {
namespace {

using Sources = std::vector<cuda::KernelSource>;

/// As plain values, which Python can compare and send to other processes.
Any to_python(const Sources& sources) {
  Array<Any> all;
  for (const cuda::KernelSource& s : sources) {
    all.push_back(Array<Any>{s.name, s.header, s.function, s.params, s.threads, s.resident});
  }
  return all;
}

cuda::KernelSource read_source(Call& call) {
  return {call.text("name"),
          call.text("header"),
          call.text("function"),
          call.text("params"),
          call.value<int>("threads", "an int"),
          call.value<int>("resident", "an int")};
}

int read_target(Call& call) { return call.value<int>("the target", "an int"); }

}  // namespace

FALCHION_FFI(norm_kernel_set, "rms_norm") {
  const int target = read_target(call);
  return to_python(kernels_of(call.check(), NormArguments(call).problem({}), target));
}

FALCHION_FFI(quantize_kernel_set, "quantize") {
  const int target = read_target(call);
  return to_python(kernels_of(call.check(), QuantizeArguments(call).problem({}), target));
}

FALCHION_FFI(dequantize_kernel_set, "dequantize") {
  read_target(call);
  const QuantizedTensor q = call.quantized();
  return to_python({cuda::dequantize_kernel(dequantize_problem(q, call.tensor("the result")))});
}

FALCHION_FFI(pack_kernel_set, "pack") {
  read_target(call);
  const QuantizedTensor q = call.quantized();
  const PackedWeight w = call.packed();
  const PackProblem problem = pack_problem(q, w, {call.optional_indices("columns")});
  const auto* const copy = std::get_if<QuantizedCopy>(&problem);
  return to_python(copy ? cuda::copy_quantized_kernels(*copy) : Sources{cuda::pack_kernel(q.format)});
}

// With offsets it is grouped_linear.
FALCHION_FFI(linear_kernel_set, "linear") {
  const int target = read_target(call);
  const GemmProblem problem = LinearArguments(call).problem;
  Sources sources = kernels_of(call.check(), problem, target);
  if (problem.groups) sources.push_back(cuda::clear_ungrouped_rows_kernel());
  return to_python(sources);
}

FALCHION_FFI(moe_kernel_set, "moe") {
  const int target = read_target(call);
  return to_python(kernels_of(call.check(), MoeArguments(call).problem, target));
}

// These two take the folder, the target and a kernel, and return its file. The first returns None if there is none.
FALCHION_FFI(find_kernel, "precompile") {
  const std::string folder = call.text("the folder");
  const int target = read_target(call);
  const auto file = cuda::find_in(folder, read_source(call), target);
  return file ? Any(file->string()) : Any();
}

FALCHION_FFI(compile_into, "precompile") {
  const std::string folder = call.text("the folder");
  const int target = read_target(call);
  return cuda::compile_into(folder, read_source(call), target).string();
}

}  // namespace falchion::detail::ffi
