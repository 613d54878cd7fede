#include "core/epilogue_builder.hpp"

namespace falchion::detail {
namespace {

using Value = EpilogueBuilder::Value;

DType holder_of(DType type) { return is_integer(type) ? DType::kInt32 : DType::kFloat32; }

DType promote(Value a, Value b) {
  if (is_integer(a.type) != is_integer(b.type)) return is_integer(a.type) ? b.type : a.type;
  if (a.standing != b.standing) return a.standing > b.standing ? a.type : b.type;
  return a.type == b.type ? a.type : holder_of(a.type);
}

bool leaves_the_integers(Op op) { return op == Op::kDivide || op == Op::kLeakyRelu || op >= Op::kTanh; }

}  // namespace

Value EpilogueBuilder::accum(DType type) {
  return {rounded(emit({Op::kAccum, holder_of(type)}), type), type, Standing::kTensor};
}

Value EpilogueBuilder::load(const Rows& tensor, Standing standing) {
  const bool is_fp8 = bytes_of(tensor.dtype) == 1 && !is_integer(tensor.dtype);  // PyTorch has no arithmetic on FP8
  return {emit({.op = Op::kLoad, .type = tensor.dtype, .operand = add_tensor(tensor, {})}),
          is_fp8 ? DType::kFloat32 : tensor.dtype, standing};
}

Value EpilogueBuilder::number(Word bits, DType type) {
  epilogue_.operands.number[numbers_] = bits;
  return {emit({.op = Op::kNumber, .type = type, .operand = numbers_++}), type, Standing::kNumber};
}

Value EpilogueBuilder::apply(Op op, Value a, Value b) {
  DType type = promote(a, b);
  if (is_integer(type) && leaves_the_integers(op)) type = DType::kFloat32;
  // Tensors are first converted to the result's type. Numbers keep their 32 bits.
  const auto input = [&](Value value) {
    const uint16_t held = held_like(value, type);
    return value.type == type || value.standing == Standing::kNumber ? held : rounded(held, type);
  };
  const uint16_t first = input(a);
  const uint16_t second = b.instruction == a.instruction ? first : input(b);
  return {rounded(emit({op, holder_of(type), first, second}), type), type, greater(a.standing, b.standing)};
}

void EpilogueBuilder::write(Op op, Value value, const Rows& tensor, ReducedAxes reduced) {
  emit({.op = op, .type = tensor.dtype, .a = held_like(value, tensor.dtype), .operand = add_tensor(tensor, reduced)});
}

uint16_t EpilogueBuilder::emit(const Instruction& instruction) {
  epilogue_.program.push_back(instruction);
  return uint16_t(epilogue_.program.size() - 1);
}

uint16_t EpilogueBuilder::add_tensor(const Rows& tensor, ReducedAxes reduced) {
  epilogue_.operands.set(tensors_, tensor);
  epilogue_.operands.reduced[tensors_] = reduced;
  return tensors_++;
}

uint16_t EpilogueBuilder::held_like(Value value, DType type) {
  if (is_integer(value.type) == is_integer(type)) return value.instruction;
  return emit({is_integer(type) ? Op::kToInt : Op::kToFloat, holder_of(type), value.instruction});
}

uint16_t EpilogueBuilder::rounded(uint16_t instruction, DType type) {
  return type == holder_of(type) ? instruction : emit({Op::kRound, type, instruction});
}

}  // namespace falchion::detail
