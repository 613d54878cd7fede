// The rules for epilogues, which turn what a user wrote into a typed program.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/gemm/epilogue.hpp"
#include "core/check.hpp"

namespace falchion::detail {

/// An epilogue in the user's terms, flattened. Its text serves error messages and goes no further.
struct EpilogueSource {
  struct Node {
    /// A function's name or an operator's symbol; or "<accum>", "<read>" or "<write>", which no function can be called.
    std::string op;
    int line;
    std::vector<int> inputs;   ///< earlier nodes
    int operand;               ///< that is read or written
    std::optional<Dims> axes;  ///< that a reduction names
  };

  struct Operand {
    std::string name;
    std::variant<TensorSpan, double, int64_t> value;
  };

  std::vector<Node> nodes;
  std::vector<Operand> operands;
};

/// Every load comes before every write, so a result may replace an input in place.
struct Epilogue {
  std::vector<Instruction> program;
  EpilogueOperands operands{};
};

/// Checks all that does not depend on the GEMM.
void check_structure(const Check& check, const EpilogueSource& source);

struct CheckedEpilogue {
  Epilogue epilogue;
  std::vector<Argument> written;  ///< refer into the source
};

/// For sums of type `accumulator` in the shape of `out`, on its device.
CheckedEpilogue checked_epilogue(const Check& check, const EpilogueSource& source, DType accumulator, Argument out);

/// out = accum
Epilogue plain_epilogue(DType accumulator, const Rows& out);

/// Whether an epilogue can load and store tensors of this type.
constexpr bool is_epilogue_type(DType dtype) {
  return dtype != DType::kFloat8E8M0FNU && dtype != DType::kFloat4E2M1FNx2;
}

}  // namespace falchion::detail
