#include "core/epilogue.hpp"

#include <algorithm>
#include <utility>

#include "core/epilogue_builder.hpp"
#include "core/strides.hpp"

namespace falchion::detail {
namespace {

using Node = EpilogueSource::Node;
using Value = EpilogueBuilder::Value;
using Standing = EpilogueBuilder::Standing;

struct Term {
  std::string_view name;
  Op op;  ///< the last, for a function that is made of several
  size_t inputs;
};

constexpr Term kVocabulary[] = {
    {"<accum>", Op::kAccum, 0},
    {"<read>", Op::kLoad, 0},
    {"<write>", Op::kStore, 1},
    {"+", Op::kAdd, 2},
    {"-", Op::kSubtract, 2},
    {"*", Op::kMultiply, 2},
    {"/", Op::kDivide, 2},
    {"unary -", Op::kNegate, 1},
    {"identity", Op::kRound, 1},
    {"relu", Op::kRelu, 1},
    {"leaky_relu", Op::kLeakyRelu, 2},
    {"tanh", Op::kTanh, 1},
    {"sigmoid", Op::kSigmoid, 1},
    {"exp", Op::kExp, 1},
    {"silu", Op::kSilu, 1},
    {"hardswish", Op::kHardswish, 1},
    {"gelu", Op::kGelu, 1},
    {"maximum", Op::kMaximum, 2},
    {"minimum", Op::kMinimum, 2},
    {"multiply_add", Op::kAdd, 3},
    {"sum", Op::kSum, 1},
    {"max", Op::kMax, 1},
    {"min", Op::kMin, 1},
};

/// A Check whose messages give a node's line.
struct At {
  const Check& check;
  const Node& node;

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    check.value(holds, "line ", node.line, " of the epilogue: ", parts...);
  }

  [[nodiscard]] const Term& term() const {
    const Term* const found = std::ranges::find(kVocabulary, node.op, &Term::name);
    require(found != std::end(kVocabulary), "there is no function '", node.op,
            "'; there are identity, relu, leaky_relu, tanh, sigmoid, exp, silu, hardswish, gelu, maximum, minimum, ",
            "multiply_add, permute, reshape, sum, max and min");
    return *found;
  }
};

bool is_reduction(const Node& node) { return node.op == "sum" || node.op == "max" || node.op == "min"; }

void check_operand(const At& at, const EpilogueSource::Operand& operand, int& tensors) {
  const auto& [name, value] = operand;
  if (const auto* tensor = std::get_if<TensorSpan>(&value)) {
    at.require(is_epilogue_type(tensor->dtype), name, " cannot be ", tensor->dtype);
    at.require(++tensors <= kMaxEpilogueTensors, "an epilogue may read and write ", kMaxEpilogueTensors,
               " tensors in all, and ", name, " is one more");
    return;
  }
  at.require(at.node.op == "<read>", name, " is returned, so it must be a tensor, but it is a number");
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    at.require(std::in_range<int32_t>(*integer), "the integer ", *integer,
               " does not fit in 32 bits; write it as a float");
  }
}

/// Sizes of 1 mean nothing, wherever they stand.
std::vector<int64_t> squeezed(const Dims& shape) {
  std::vector<int64_t> sizes(shape.begin(), shape.end());
  std::erase(sizes, 1);
  return sizes;
}

/// As NumPy does it, but for leading axes of size 1, which are dropped.
TensorSpan broadcast(const At& at, Argument argument, const Dims& shape) {
  const TensorSpan& tensor = argument.tensor;
  TensorSpan result{tensor.data, tensor.dtype, shape, shape, tensor.device};
  for (int axis = 0; axis < shape.size(); ++axis) result.strides[axis] = 0;
  for (int own = 0, axis = shape.size() - tensor.shape.size(); own < tensor.shape.size(); ++own, ++axis) {
    if (tensor.shape[own] == 1) continue;
    at.require(axis >= 0 && tensor.shape[own] == shape[axis], argument.name, " has shape ", tensor.shape,
               ", which does not broadcast to ", shape);
    result.strides[axis] = tensor.strides[own];
  }
  return result;
}

/// The destination of a reduction that names its axes, with a size of 1 on each of them. Batches are always reducible.
TensorSpan with_reduced_axes(const At& at, Argument destination, const Dims& axes, const Dims& shape) {
  const int rank = shape.size();
  Dims kept = shape;
  for (const int64_t axis : axes) {
    at.require(axis >= -rank && axis < rank, "dim ", axis, " does not exist in a result of shape ", shape);
    kept[int(axis + rank) % rank] = 1;
  }
  const TensorSpan& given = destination.tensor;
  const Dims expected = kept;
  if (rank == 3 && squeezed(given.shape) != squeezed(kept)) kept[0] = 1;
  at.require(squeezed(given.shape) == squeezed(kept), "dim=", axes, " folds ", shape, " to ", expected, ", but ",
             destination.name, " has shape ", given.shape);

  TensorSpan result{given.data, given.dtype, kept, kept, given.device};
  for (int axis = 0, own = 0; axis < rank; ++axis) {
    if (kept[axis] == 1) continue;
    while (given.shape[own] == 1) ++own;
    result.strides[axis] = given.strides[own++];
  }
  return result;
}

class Lowering {
 public:
  Lowering(const Check& check, const EpilogueSource& source, DType accumulator, Argument out)
      : check_(check), source_(source), shape_(out.tensor.shape), out_(out) {
    for (const Node& node : source.nodes) {
      const At at{check, node};
      const Op op = at.term().op;
      if (node.op == "multiply_add") {
        const Value product = builder_.apply(Op::kMultiply, values_[node.inputs[0]], values_[node.inputs[1]]);
        values_.push_back(builder_.apply(Op::kAdd, product, values_[node.inputs[2]]));
      } else if (op == Op::kAccum) {
        values_.push_back(builder_.accum(accumulator));
      } else if (op == Op::kLoad) {
        values_.push_back(read(at, source.operands[node.operand]));
      } else if (node.op == "identity" || op == Op::kStore || is_reduction(node)) {
        values_.push_back(values_[node.inputs[0]]);
      } else {
        values_.push_back(builder_.apply(op, values_[node.inputs.front()], values_[node.inputs.back()]));
      }
    }
    for (const Node& node : source.nodes) {
      if (node.op == "<write>") write(node);
    }
  }

  CheckedEpilogue finish() && { return {std::move(builder_).finish(), std::move(written_)}; }

 private:
  Value read(const At& at, const EpilogueSource::Operand& operand) {
    if (const auto* real = std::get_if<double>(&operand.value)) {
      return builder_.number(bits_of(float(*real)), DType::kFloat32);
    }
    if (const auto* integer = std::get_if<int64_t>(&operand.value))
      return builder_.number(Word(*integer), DType::kInt32);
    const Argument argument{operand.name, std::get<TensorSpan>(operand.value)};
    check_.readable(argument, out_);
    read_.push_back(argument);
    return builder_.load(rows_of(broadcast(at, argument, shape_)),
                         argument.tensor.shape.size() == 0 ? Standing::kZeroDimensional : Standing::kTensor);
  }

  void write(const Node& node) {
    const EpilogueSource::Operand& operand = source_.operands[node.operand];
    const Argument argument{operand.name, std::get<TensorSpan>(operand.value)};
    const Node& producer = source_.nodes[node.inputs[0]];
    const Value value = values_[node.inputs[0]];
    check_.writable(argument, out_);
    for (const Argument& other : written_) check_.disjoint(argument, other);
    written_.push_back(argument);
    if (is_reduction(producer)) return reduce({check_, producer}, value, argument);

    const At at{check_, node};
    const TensorSpan tensor = broadcast(at, argument, shape_);
    at.require(squeezed(argument.tensor.shape) == squeezed(shape_), argument.name, " must have shape ", shape_,
               ", but has ", argument.tensor.shape);
    for (const Argument& input : read_) {
      if (!is_same_view(broadcast(at, input, shape_), tensor)) check_.disjoint(argument, input);
    }
    builder_.write(Op::kStore, value, rows_of(tensor));
  }

  void reduce(const At& at, Value value, Argument destination) {
    const DType type = destination.tensor.dtype;
    at.require(is_floating(type) || (type == DType::kInt32 && is_integer(value.type)), at.node.op, " of ", value.type,
               " values cannot go into ", destination.name, ", which is ", type);
    for (const Argument& input : read_) check_.disjoint(destination, input);

    const auto& axes = at.node.axes;
    const TensorSpan aligned = axes ? with_reduced_axes(at, destination, *axes, shape_) : destination.tensor;
    const auto is_reduced = [&](int from_last) {
      return from_last >= aligned.shape.size() || aligned.shape[aligned.shape.size() - 1 - from_last] == 1;
    };
    const ReducedAxes reduced_axes{is_reduced(2), is_reduced(1), is_reduced(0)};
    const TensorSpan tensor = broadcast(at, {destination.name, aligned}, shape_);
    at.require(reduced_axes.rows || reduced_axes.columns, at.node.op, " goes into a scalar, a row or a column, but ",
               destination.name, " has shape ", destination.tensor.shape);
    builder_.write(at.term().op, value, rows_of(tensor), reduced_axes);
  }

  const Check& check_;
  const EpilogueSource& source_;
  const Dims& shape_;
  Argument out_;
  EpilogueBuilder builder_;
  std::vector<Value> values_;  // one for each node
  std::vector<Argument> read_;
  std::vector<Argument> written_;
};

}  // namespace

void check_structure(const Check& check, const EpilogueSource& source) {
  int tensors = 0;
  for (int index = 0; const Node& node : source.nodes) {
    const At at{check, node};
    const Term& term = at.term();
    at.require(index < kMaxEpilogueNodes, "an epilogue may have ", kMaxEpilogueNodes,
               " operands, numbers, operations and results in all, and this one has more");
    at.require(node.inputs.size() == term.inputs, node.op, " takes ", term.inputs, " argument",
               term.inputs == 1 ? "" : "s", ", but is given ", node.inputs.size());
    at.require(!node.axes || is_reduction(node), node.op, " takes no dim");
    for (const int input : node.inputs) {
      at.require(input >= 0 && input < index, "an input comes from nowhere");
      at.require(term.op == Op::kStore || !is_reduction(source.nodes[input]), "the result of ", source.nodes[input].op,
                 " is complete only when the GEMM is, so it can be returned but not computed with");
    }
    if (term.op == Op::kLoad || term.op == Op::kStore) check_operand(at, source.operands.at(node.operand), tensors);
    ++index;
  }
}

CheckedEpilogue checked_epilogue(const Check& check, const EpilogueSource& source, DType accumulator, Argument out) {
  check_structure(check, source);
  return Lowering(check, source, accumulator, out).finish();
}

Epilogue plain_epilogue(DType accumulator, const Rows& out) {
  EpilogueBuilder builder;
  builder.write(Op::kStore, builder.accum(accumulator), out);
  return std::move(builder).finish();
}

}  // namespace falchion::detail
