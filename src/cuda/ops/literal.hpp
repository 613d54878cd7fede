// Constants as device source spells them.
#pragma once

#include "core/check.hpp"
#include "falchion/common/format.hpp"

namespace falchion::detail::cuda {

inline std::string literal(DType dtype) { return concat("DType(", int(dtype), ")"); }
inline std::string literal(Format format) { return concat("Format(", int(format), ")"); }
inline std::string literal(bool value) { return value ? "true" : "false"; }

}  // namespace falchion::detail::cuda
