// Constants as device source spells them.
#pragma once

#include <vector>

#include "common/gemm/epilogue.hpp"
#include "common/params/walk.hpp"
#include "core/check.hpp"
#include "core/formats.hpp"

namespace falchion::detail::cuda {

inline std::string literal(DType dtype) { return concat("DType(", int(dtype), ")"); }
inline std::string literal(Format format) { return concat("Format(", int(format), ")"); }
inline std::string literal(bool value) { return value ? "true" : "false"; }
inline std::string literal(RowAccess access) { return concat("RowAccess(", int(access), ")"); }

/// Only numbers: this is all that an epilogue adds to a kernel's source.
inline std::string literal(const Instruction& i) {
  return concat("Instruction{Op(", int(i.op), "), ", literal(i.type), ", ", i.a, ", ", i.b, ", ", i.operand, "}");
}

/// As template arguments that follow another.
inline std::string literal(const std::vector<Instruction>& program) {
  std::string arguments;
  for (const Instruction& instruction : program) arguments += concat(",\n    ", literal(instruction));
  return arguments;
}

inline std::string literal(const Walk& w) {
  return concat("{.access = ", literal(w.access), ", .length = ", w.length, ", .chunks = ", w.chunks,
                ", .stride = ", w.stride, ", .lanes = ", w.lanes, "}");
}

inline std::string literal(const Spread& s) {
  return concat("{.access = ", literal(s.access), ", .length = ", s.length, ", .chunks = ", s.chunks,
                ", .threads = ", s.threads, ", .rows = ", s.rows, ", .cluster = ", s.cluster,
                ", .streaming = ", literal(s.streaming), "}");
}

}  // namespace falchion::detail::cuda
