"""Seeded random cases that run on a device as they lie in memory, and on the CPU as contiguous copies.

A kernel takes a second to compile and a case milliseconds to run. So a test is one *variant*, which fixes what selects
a kernel (types, formats, a layout, a class of sizes), and each of its *cases* draws the rest from a seed. SWEEP_SEEDS
names the seeds to run: "17" repeats one case, and "$(seq 0 999)" is a longer hunt.
"""

import math
import os
import random
import zlib
from types import SimpleNamespace

import falchion as fc
import pytest
import torch
from guards import as_integers, map_tensors, poisoned, run_guarded, tensors_in
from operands import type_name
from reference import MX_FORMATS, ROW_FORMATS, same_bits, values_of, varied

LAYOUTS = ["contiguous", "padded", "shifted", "transposed", "stepped", "broadcast"]


def mix(count, **choices):
    """Variants in which the values of each choice come up equally often, in an order of their own."""
    columns = []
    for name, values in choices.items():
        columns.append((values * count)[:count])
        random.Random(f"{name} {count}").shuffle(columns[-1])
    return [dict(zip(choices, row, strict=True)) for row in zip(*columns, strict=True)]


def sweep(variants, cases=24):
    """Makes a test of check(case, variant). A GPU runs all the cases of each variant, and the CPU a twelfth."""

    def decorate(check):
        @pytest.mark.parametrize("variant", variants, ids=lambda variant: "-".join(map(type_name, variant.values())))
        def test(request, device, variant):
            usual = range(cases if device == "cuda" else math.ceil(cases / 12))
            failures = []
            for seed in map(int, os.environ.get("SWEEP_SEEDS", "").split() or usual):
                case = Case(f"{check.__name__} {variant} {seed}", device, variant["layout"])
                try:
                    check(case, SimpleNamespace(**variant))
                except Exception as error:
                    print(f"SWEEP_SEEDS={seed} pytest '{request.node.nodeid}'  # {case.last_call}")
                    failures.append(error)
            if failures:
                raise failures[0]

        return test

    return decorate


def describe(value):
    if isinstance(value, fc.QuantizedTensor):
        return f"{value.format}{' swizzled' * value.swizzled}({', '.join(map(describe, tensors_in(value)))})"
    if isinstance(value, fc.Recipe):
        return f"Recipe({', '.join(map(describe, vars(value).values()))})"
    if isinstance(value, torch.Tensor):
        return f"{type_name(value.dtype)}{list(value.shape)} by {list(value.stride())} at {value.storage_offset()}"
    return type_name(value)


def filled(view, tensor):
    as_integers(view).copy_(as_integers(tensor))
    return view


def contiguous_copy(tensor):
    return filled(poisoned(tensor.shape, tensor.dtype), tensor)


class Case(random.Random):
    """What one seed draws. It is all made on the CPU, so a seed means the same on every device."""

    def __init__(self, name, device, layout):
        super().__init__(name)
        torch.manual_seed(zlib.crc32(name.encode()))
        self.device, self.layout, self.last_call = device, layout, None

    def size(self, least, most):
        """Each octave is as likely as the next, and one size in four is at or next to the edge of a tile."""
        size = round(math.exp(self.uniform(math.log(least + 1), math.log(most + 1)))) - 1
        if self.random() < 0.25:
            size = 2 ** round(math.log2(size + 1)) + self.randint(-1, 1)
        return min(max(size, least), most)

    def width(self, least, most, ragged, even=False):
        """A ragged row ends inside a vector, whatever its type, and any other ends with one."""
        ends = (2,) if even else (1, 2, 3)
        return self.choice([n for n in range(least, most + 1) if (n % 4 in ends if ragged else n % 32 == 0)])

    def axes(self, rows, fewest=0):
        """Up to three leading axes that hold no more than this many rows, and more than half as many."""
        axes = []
        for _ in range(self.choice([0, 0, 1, 2])):
            axes.append(self.randint(1, max(min(rows, 5), 1)))
            rows //= axes[-1]
        return (*axes, rows) if axes or rows != 1 or fewest else ()

    def lay_out(self, tensor, always=False, broadcast=True):
        """In the variant's layout, or for half of the tensors contiguous. To broadcast is to change the values."""
        if tensor is None:
            return None
        layout = self.layout if always or self.random() < 0.5 else "contiguous"
        if layout == "contiguous" or tensor.ndim == 0 or tensor.numel() == 0:
            return contiguous_copy(tensor)
        if layout == "broadcast" and broadcast:
            return contiguous_copy(tensor.narrow(self.randrange(max(tensor.ndim - 1, 1)), 0, 1)).expand(tensor.shape)

        # From the axis whose elements are nearest in memory to that whose elements are farthest apart.
        last = tensor.ndim - 1
        order = [last, *self.sample(range(last), last)] if self.random() < 0.3 else [*range(last, -1, -1)]
        if layout == "transposed":
            order[:2] = order[1::-1]
        strides, stride = [0] * tensor.ndim, self.randint(2, 3) if layout == "stepped" else 1
        for axis in order:
            strides[axis] = stride
            stride *= tensor.shape[axis]
            if layout == "shifted":
                stride += self.randint(0, 3)
            elif axis == order[0]:
                stride += -stride % 16 + 16 * self.randint(0, 2)
            elif self.random() < 0.3:
                stride += strides[axis]
        shift = self.choice([1, 2, 3, 5, 7]) if layout == "shifted" else 0
        return filled(poisoned(tensor.shape, tensor.dtype, strides=strides, shift=shift), tensor)

    def lay_out_quantized(self, q, broadcast=True):
        scale = contiguous_copy(q.scale) if q.swizzled else self.lay_out(q.scale, broadcast=False)
        data = self.lay_out(q.data, always=True, broadcast=broadcast)
        return q._with(data=data, scale=scale, global_scale=self.lay_out(q.global_scale, broadcast=False))

    def recipe(self, format, rows=()):
        """With a global scale for all, or for each index of the first few axes of `rows`."""
        options = {"swizzled": format in ROW_FORMATS and self.random() < 0.3}
        if format in MX_FORMATS:
            options["rounding"] = self.choice(["up", "floor", "even"])
        if format == "nvfp4":
            options["global_scale"] = contiguous_copy(0.01 + 0.02 * torch.rand(rows[: self.randint(0, len(rows))]))
        return fc.Recipe(format, **options)

    def operand(self, kind, *shape, size=1.0, draw=varied, broadcast=True, own_scales=False):
        """Of a type or a format, with its FP64 values. With `own_scales` rows or groups may differ in global scale."""
        dense = draw(*shape) * size
        if isinstance(kind, torch.dtype):
            tensor = self.lay_out(dense.to(kind), always=True, broadcast=broadcast)
            return tensor, tensor.double()
        plain = fc.quantize(dense, kind)
        q = fc.quantize(dense, kind, swizzled=self.recipe(kind).swizzled)
        if kind == "nvfp4" and own_scales:
            q.global_scale = q.global_scale * (0.5 + torch.rand(shape[: self.randrange(len(shape))]))
        q = self.lay_out_quantized(q, broadcast)
        return q, values_of(plain._with(data=q.data, global_scale=q.global_scale))

    def out(self, shape, dtype):
        return self.lay_out(poisoned(shape, dtype), always=True, broadcast=False)

    def quantized_out(self, shape, recipe):
        """Half of the time None, which leaves it to the function."""
        if self.random() < 0.5:
            return None
        like = quantize_by(torch.zeros(shape), recipe)
        data, scale = (poisoned(part.shape, part.dtype) for part in (like.data, like.scale))
        return self.lay_out_quantized(like._with(data=data, scale=scale, global_scale=None), broadcast=False)

    def on_device(self, call, *args, **kwargs):
        arguments = [*map(describe, args), *(f"{name}={describe(value)}" for name, value in kwargs.items())]
        self.last_call = f"{call.__name__}({', '.join(arguments)})"
        return run_guarded(self.device, call, args, kwargs)

    def on_both(self, call, *args, **kwargs):
        """The device's results, and the CPU's for contiguous copies. On the CPU, strides never change a bit."""
        ours = self.on_device(call, *args, **kwargs)
        theirs = run_guarded("cpu", call, *map_tensors(contiguous_copy, (args, kwargs)))
        if self.device == "cpu":
            assert_same_bytes(ours, theirs)
        return ours, theirs


def quantize_by(x, recipe):
    return fc.quantize(x, **vars(recipe))


def assert_same_bytes(ours, theirs):
    for index, pair in enumerate(zip(tensors_in(ours), tensors_in(theirs), strict=True)):
        assert same_bits(*map(contiguous_copy, pair)), f"tensor {index} of the results differs"
