// Our declarations of the driver API against cuda.h. It only has to compile.
#include <cuda.h>

#include <cstddef>
#include <string_view>
#include <type_traits>

#include "common/params/tensor_map.hpp"
#include "cuda/runtime/driver.hpp"

using namespace falchion::detail;
using namespace falchion::detail::cuda;

#define SAME_FIELD(Ours, ours, Theirs, theirs) static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs))

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) && alignof(TensorMap) >= alignof(CUtensorMap));

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
SAME_FIELD(LaunchAttribute, id, CUlaunchAttribute, id);
SAME_FIELD(LaunchAttribute, value, CUlaunchAttribute, value);

static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
SAME_FIELD(LaunchConfig, grid, CUlaunchConfig, gridDimX);
SAME_FIELD(LaunchConfig, block, CUlaunchConfig, blockDimX);
SAME_FIELD(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_FIELD(LaunchConfig, stream, CUlaunchConfig, hStream);
SAME_FIELD(LaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_FIELD(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);

static_assert(sizeof(SmResource) == sizeof(CUdevResource));
SAME_FIELD(SmResource, count, CUdevResource, sm.smCount);
#if CUDA_VERSION >= 13000
SAME_FIELD(SmResource, coscheduled, CUdevResource, sm.smCoscheduledAlignment);
#endif

/// Of one size, as is what they point to where both say.
template <class Ours, class Theirs>
constexpr bool passes_as() {
  using OurTarget = std::remove_pointer_t<Ours>;
  using TheirTarget = std::remove_pointer_t<Theirs>;
  if constexpr (requires { sizeof(OurTarget) + sizeof(TheirTarget); }) {
    if (sizeof(OurTarget) != sizeof(TheirTarget)) return false;
  }
  return sizeof(Ours) == sizeof(Theirs);
}

template <class... Ours, class... Theirs>
constexpr bool same_arguments(Entry<Ours...> /*ours*/, CUresult (* /*theirs*/)(Theirs...)) {
  return (passes_as<Ours, Theirs>() && ...);
}

// cuda.h turns a plain name into that of its current version.
#define QUOTE(name) #name
#define SAME_ENTRY(member, function)                                        \
  static_assert(std::string_view(Driver{}.member.name) == QUOTE(function)); \
  static_assert(same_arguments(Driver{}.member, function))

// A SAME_ENTRY for each entry, and an assertion for each number, which the test finds in the sources.
#include "found.inc"
