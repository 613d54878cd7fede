// What the library found and what it is made of, for `falchion info` and for tests.
#include <tvm/ffi/container/map.h>

#include <cstring>

#include "core/formats.hpp"
#include "cuda/ops/operators.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "ffi/call.hpp"

namespace falchion::detail::ffi {
namespace {

using Record = tvm::ffi::Map<String, Any>;

template <class Visit>
Any with_narrow_type(const Check& check, const std::string& name, const Visit& visit) {
  if (name == "float16") return visit(Float16{});
  if (name == "bfloat16") return visit(BFloat16{});
  if (name == "float8_e4m3fn") return visit(Float8E4M3FN{});
  if (name == "float8_e5m2") return visit(Float8E5M2{});
  if (name == "float8_e8m0fnu") return visit(Float8E8M0FNU{});
  if (name == "float4_e2m1fn") return visit(Float4E2M1FN{});
  check.fail(Error::Kind::kValue, "there is no narrow type '", name, "'");
}

/// Maps the bytes of an array of From to those of an array of To.
template <class From, class Convert>
tvm::ffi::Bytes map_array(const tvm::ffi::Bytes& bytes, const Convert& convert) {
  std::string result;
  for (size_t offset = 0; offset + sizeof(From) <= bytes.size(); offset += sizeof(From)) {
    From from{};
    std::memcpy(&from, bytes.data() + offset, sizeof(From));
    const auto to = convert(from);
    result.append(reinterpret_cast<const char*>(&to), sizeof(to));
  }
  return result;
}

}  // namespace

FALCHION_FFI(suggest_compilers, "suggest_compilers") {
  const auto paths = call.value<Array<String>>("paths", "a list of str");
  cuda::suggest_compilers({paths.begin(), paths.end()});
  return {};
}

FALCHION_FFI(compiler, "compiler") {
  const cuda::Compiler& found = cuda::compiler();
  return Record{{"path", found.path}, {"version", concat(found.major, '.', found.minor)}};
}

FALCHION_FFI(driver_version, "driver_version") {
  const int version = cuda::driver().version;
  return concat(version / 1000, '.', version % 1000 / 10);
}

FALCHION_FFI(gpus, "gpus") {
  Array<Any> found;
  for (const cuda::Gpu& gpu : cuda::gpus()) {
    found.push_back(Record{
        {"name", gpu.name}, {"sm", gpu.sm}, {"multiprocessors", gpu.multiprocessors}, {"memory", gpu.memory_bytes}});
  }
  return found;
}

FALCHION_FFI(sm_of, "sm_of") {
  const std::optional<int> sm = cuda::find_sm(call.value<int>("the GPU's index", "an int"));
  return sm ? Any(*sm) : Any();
}

FALCHION_FFI(pretend_sm, "pretend_sm") {
  cuda::pretend_sm(call.value<int>("the compute capability", "an int"));
  return {};
}

FALCHION_FFI(compile_for_racecheck, "compile_for_racecheck") {
  cuda::compile_for_racecheck();
  return {};
}

// A framework's own conversion would round, or flush to zero, as the caller's floating-point mode says.
FALCHION_FFI(float32_bits, "global_scale") { return int32_t(bits_of(call.number("it"))); }

FALCHION_FFI(cache_folder, "cache_folder") { return cuda::DiskCache::default_folder().string(); }

// Those that have a packed layout, with their blocks.
FALCHION_FFI(packed_formats, "packed_formats") {
  tvm::ffi::Map<String, int> blocks;
  for (const Format format : kPackedFormats) blocks.Set(info_of(format).name, info_of(format).block);
  return blocks;
}

FALCHION_FFI(kernel_names, "kernel_names") {
  Array<String> names;
  for (const cuda::KernelSource& source : cuda::catalog(call.value<int>("target", "an int")))
    names.push_back(source.name);
  return names;
}

// Compiles a kernel of kernel_names() through the disk cache, and returns the cubin and the log.
FALCHION_FFI(compile_kernel, "compile_kernel") {
  const int target = call.value<int>("target", "an int");
  const std::string name = call.text("name");
  for (const cuda::KernelSource& source : cuda::catalog(target)) {
    if (source.name != name) continue;
    const cuda::Cubin cubin = cuda::compile(source, target);
    return Array<Any>{tvm::ffi::Bytes(cubin.image), cubin.log};
  }
  call.check().fail(Error::Kind::kValue, "there is no kernel '", name, "' for sm_", target);
}

// The codecs of narrow_float.hpp, over the bytes of arrays.
FALCHION_FFI(widen, "widen") {
  return with_narrow_type(call.check(), call.text("type"), [&]<class T>(T) -> Any {
    return map_array<T>(call.value<tvm::ffi::Bytes>("codes", "bytes"), [](T code) { return float(code); });
  });
}

FALCHION_FFI(narrow, "narrow") {
  return with_narrow_type(call.check(), call.text("type"), [&]<class T>(T) -> Any {
    const auto values = call.value<tvm::ffi::Bytes>("values", "bytes");
    if constexpr (requires { T::saturate(0.0F); }) {
      if (call.flag("saturate")) return map_array<float>(values, [](float value) { return T::saturate(value); });
    }
    return map_array<float>(values, [](float value) { return T(value); });
  });
}

}  // namespace falchion::detail::ffi
