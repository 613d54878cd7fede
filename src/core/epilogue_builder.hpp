// Builds a typed program from values, under PyTorch's rules for promotion and rounding.
#pragma once

#include "core/epilogue.hpp"

namespace falchion::detail {

class EpilogueBuilder {
 public:
  /// Of two values that are both integers or both not, the one that is later in this list sets the result's type.
  enum class Standing : uint8_t { kNumber, kZeroDimensional, kTensor };

  struct Value {
    uint16_t instruction;
    DType type;
    Standing standing;
  };

  Value accum(DType type);
  Value load(const Rows& tensor, Standing standing = Standing::kTensor);
  Value number(Word bits, DType type);
  /// An operation of one input takes it twice.
  Value apply(Op op, Value a, Value b);
  /// `op` is kStore, or a reduction along `reduced`.
  void write(Op op, Value value, const Rows& tensor, ReducedAxes reduced = {});

  Epilogue finish() && { return std::move(epilogue_); }

 private:
  uint16_t emit(const Instruction& instruction);
  uint16_t add_tensor(const Rows& tensor, ReducedAxes reduced);
  /// As FP32 or as an int32, whichever `type` is held in.
  uint16_t held_like(Value value, DType type);
  uint16_t rounded(uint16_t instruction, DType type);

  Epilogue epilogue_;
  uint16_t tensors_ = 0;
  uint16_t numbers_ = 0;
};

}  // namespace falchion::detail
