// What a product or a layer reads, gathered so that all it writes can be checked against it.
#pragma once

#include <array>

#include "core/operand.hpp"

namespace falchion::detail {

/// Refers to the caller's tensors, and allocates nothing.
class Inputs {
 public:
  void add(std::string_view name, const AnyOperand& operand) { entries_.at(count_++) = {name, &operand, nullptr}; }
  void add(std::string_view name, const TensorSpan& tensor) { entries_.at(count_++) = {name, nullptr, &tensor}; }
  void add(std::string_view name, const std::optional<TensorSpan>& tensor) {
    if (tensor) add(name, *tensor);
  }

  void check_apart(const Check& check, Argument written) const {
    for (const auto& [name, operand, tensor] : std::span(entries_).first(count_)) {
      if (operand) check_disjoint(check, written, name, *operand);
      if (tensor) check.disjoint(written, {name, *tensor});
    }
  }

  /// A workspace, if there is one, overlaps neither these nor `out`.
  void check_workspace(const Check& check, const std::optional<TensorSpan>& given, Argument out) const {
    if (!given) return;
    const Argument workspace{"workspace", *given};
    check.readable(workspace, out);
    check.contiguous(workspace);
    check_apart(check, workspace);
    check.disjoint(workspace, out);
  }

 private:
  struct Entry {
    std::string_view name;
    const AnyOperand* operand;
    const TensorSpan* tensor;
  };

  std::array<Entry, 7> entries_{};  // as many as moe has
  size_t count_ = 0;
};

}  // namespace falchion::detail
