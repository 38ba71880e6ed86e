"""This module writes out the ATen operations that lead from a kernel's inputs to its outputs."""

import math
import operator
import re
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.editing.helper.call import Buffer, Call, present
from kernelext.backends.torch.editing.helper.holders import Form, Forms, Role
from kernelext.backends.torch.editing.helper.values import Value, values_in

_HALVES = (torch.float16, torch.bfloat16)
_ROUNDING = re.compile(r"\.to\(tl\.b?float16\)|static_cast<(half|bfloat)>")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COPIES = ("copy", "copy_", "_foreach_copy", "_foreach_copy_")
_IGNORED = ("layout", "pin_memory", "requires_grad", "memory_format")
# One operation on float32 is good to 1e-7. A sum's error grows with its length and its order.
_POINTWISE, _SUMMED = 1e-5, 1e-4
_TF32 = 5e-3
_SPELLED = {
    "fma": "{0} * {1} + {2}",
    "view": "{0}.reshape({1})",
    "_unsafe_view": "{0}.reshape({1})",
    "reshape": "{0}.reshape({1})",
    "device_put": "{0}",
    "lift_fresh_copy": "{0}",
    "inductor_force_stride_order": "{0}",
    "inductor_lookup_seed": "{0}[{1}]",
    "prepare_softmax_online": "(top := {0}.amax({1}, True)), ({0} - top).exp().sum({1}, True)",
}


class NoReference(Exception):
    """The message completes "There are no operations to compare with, because ..."."""


class Comparison(NamedTuple):
    buffers: list[Buffer]
    views: list[str]  # the parts of those that the kernel should write
    got: str
    expected: str
    tolerance: float  # 0 for integers
    may_be_view: bool


class Reference:
    """A Reference has `lines` of PyTorch, and the `comparisons` to make after the launch."""

    def __init__(self, call: Call, forms: Forms) -> None:
        self._call, self._forms = call, forms
        self._names: dict[Value, str] = {}
        self._tolerances: dict[Value, float] = {}
        # Inductor computes half precision in float32, and only some releases round at a cast.
        self._rounds = bool(_ROUNDING.search(call.kernel.text))
        self.lines: list[str] = []
        self.read: set[Buffer] = set()
        self.random: set[str] = set()  # "rand" or "randn"
        self.comparisons = [self._comparison(value, form) for value, form in self._outputs()]
        for buffer in call.buffers:
            if not (buffer.is_written or buffer in self.read):
                raise NoReference(f"`{buffer.name}` holds no value of the ATen graph")

    def _outputs(self) -> list[tuple[Value, Form]]:
        call = self._call
        last = {call.buffer(name): name for name in call.computed}
        wanted = {name: b for b, name in last.items() if b and b.is_written}
        found: list[tuple[Value, Form]] = []
        for value, forms in self._forms.items():
            for form in forms:
                names = set(form.names)
                # The first value in a buffer is the one that made it. Later ones are views.
                earlier = (v for v, f in found if names & set(f.names))
                if (
                    form.role != "unbiased"
                    and names <= wanted.keys()
                    and all(v != value and v.node is value.node and len(names) > 1 for v in earlier)
                ):
                    found.append((value, form))
        covered = {wanted[name] for _, form in found for name in form.names}
        for buffer in call.buffers:
            if buffer.is_written and not buffer.is_zeroed and buffer not in covered:
                raise NoReference(f"`{buffer.name}` holds no value of the ATen graph")
        if not found:
            raise NoReference("it writes nothing")
        return found

    def _comparison(self, value: Value, form: Form) -> Comparison:
        # A kernel that copies a value into another layout has that value as its input.
        expected = self._name(value)
        buffers = self._buffers(form)
        assert buffers
        views = form.views(buffers)
        checked = form._replace(formula=form.formula + form.factor)
        got = views[0] if form.formula == "{0}" else _evaluated(checked, buffers)
        tolerance = tolerance_of(self._call, buffers[0].dtype)
        tolerance = tolerance and max(tolerance, self._tolerances[value])
        is_fresh = any(line.startswith(f"{expected} = aten.") for line in self.lines)
        may_be_view = not is_fresh or getattr(value.node.target, "is_view", False)
        return Comparison(buffers, views, got, expected, tolerance, may_be_view)

    def _buffers(self, form: Form) -> list[Buffer] | None:
        buffers = [self._call.buffer(name) for name in form.names]
        return None if None in buffers else [buffer for buffer in buffers if buffer]

    def _input(self, value: Value, role: Role = "value") -> "_Text | None":
        """Return an expression for a value that the kernel reads, or None if it computes it."""
        for form in self._forms.get(value, ()):
            is_computed = any(name in self._call.computed for name in form.names)
            if form.role == role and not is_computed and (buffers := self._buffers(form)):
                self.read.update(buffers)
                return _Text(_evaluated(form, buffers))
        return None

    def _name(self, value: Value) -> str:
        """Write the lines that compute a value, and return its variable."""
        pending = [value]  # not by recursion, since a chain of operations can be very long
        while pending:
            top = pending[-1]
            if top in self._names:
                pending.pop()
            elif (held := self._input(top)) is not None:
                self._assign(top, held, 0)
            elif missing := [each for each in self._operands(top) if each not in self._names]:
                pending += reversed(missing)
            else:
                self._compute(top)
        return self._names[value]

    def _assign(self, value: Value, expression: str, tolerance: float) -> None:
        name = value.node.name if value.at is None else f"{value.node.name}_item{value.at}"
        self._names[value] = expression if expression.isidentifier() else name
        self._tolerances[value] = tolerance
        if not expression.isidentifier():
            self.lines.append(f"{name} = {expression}")

    def _arguments(self, value: Value) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments that this value depends on. A `_Text` is written as it stands."""
        args = value.args
        if value.op in _COPIES:
            return list(hooks.tree_leaves(args[1])), {}
        if value.op == "convolution" and (unbiased := self._input(value, "unbiased")):
            return [unbiased, args[2]], {}
        if args and isinstance(args[0], Value) and self._is_written_into(value):
            args[0] = self._input(args[0], "destination") or args[0]
        return args, {k: v for k, v in value.kwargs.items() if k not in _IGNORED}

    def _is_written_into(self, value: Value) -> bool:
        """Say whether the kernel writes this value over a copy of the operator's first argument."""
        own = [self._buffers(form) for form in self._forms.get(value, ())]
        first = self._forms.get(value.args[0], ())
        return any(form.role == "destination" and self._buffers(form) in own for form in first)

    def _operands(self, value: Value) -> list[Value]:
        if value.at is not None and not value.is_foreach:
            return [Value(value.node)]
        return values_in(self._arguments(value))

    def _compute(self, value: Value) -> None:
        operands = self._operands(value)
        dtypes = [x.dtype for x in hooks.tree_leaves(value.example) if torch.is_tensor(x)]
        # An edit may well round where eager PyTorch would.
        tolerance = max([0, *map(self._tolerances.__getitem__, operands), *map(_rounding, dtypes)])
        if operands == [Value(value.node)]:
            self._assign(value, f"{self._names[operands[0]]}[{value.at}]", tolerance)
        else:
            self._assign(value, self._expression(value), tolerance)

    def _expression(self, value: Value) -> str:
        node, name = value.node, value.op
        if node.op == "get_attr":
            return self._literal(operator.attrgetter(node.target)(node.graph.owning_module))
        if getattr(node.target, "namespace", None) not in ("aten", "prims") or not name:
            if node.op == "placeholder":
                raise NoReference("it reads a value of the ATen graph only in part")
            raise NoReference(f"`{node.name}` is no ATen operator")
        given, named = self._arguments(value)
        args = [self._text(each) for each in given]
        if name == "view" and isinstance(dtype := given[1], torch.dtype):
            bits = f"{args[0]}.to({given[0].example.dtype}).view({dtype})"
            return bits + ".float()" * _is_narrow(dtype)
        if name in _COMPARISONS and isinstance(given[1], float):
            # Some releases round the number to the tensor's dtype, as eager PyTorch does.
            rounded = self._text(_rounded(given[1], given[0].example.dtype))
            args[1] = rounded if rounded in self._call.kernel.text else args[1]
        if name in _SPELLED:
            return _SPELLED[name].format(*args)
        if name == "convert_element_type":
            return self._cast(args[0], given[1])
        if name == "convolution" and len(given) == 2:
            return f"{args[0]} + {args[1]}.reshape({(-1,) + (1,) * (len(value.shape) - 2)})"
        if name in _COPIES:
            return f"{self._cast(args[0], value.example.dtype)}.expand({value.shape})"
        if name == "iota":
            start, step, count = (self._text(x) for x in (named["start"], named["step"], given[0]))
            arange = f"torch.arange({count}, dtype={named['dtype']}, device=device)"
            return arange + f" * {step}" * (step != "1") + f" + {start}" * (start != "0")
        if name == "inductor_random" and not named.get("align_dtype"):
            self.random.add(given[2])
            return f"random_{given[2]}({args[1]}, {value.shape})"
        if name.startswith(("inductor_", "as_strided", "empty")) or _is_random(node):
            raise NoReference(f"plain PyTorch can't repeat its `{name}`")
        space = node.target.namespace
        listed = ", ".join([*args, *(f"{key}={self._text(each)}" for key, each in named.items())])
        # The reference must leave the kernel's buffers as they are.
        pure = name.removesuffix("_") if node.target._schema.is_mutable else name
        if not hasattr(getattr(torch.ops, space), pure):
            raise NoReference(f"`{name}` works only in place")
        function = f"aten.{pure}" if space == "aten" else f"torch.ops.{space}.{pure}"
        return f"{function}({listed})" + "[0]" * value.is_foreach

    def _cast(self, expression: str, dtype: Any) -> str:
        if dtype in _HALVES and not self._rounds:
            return f"{expression}.float()"
        return f"{expression}.to({dtype})" + ".float()" * _is_narrow(dtype)

    def _literal(self, constant: Any) -> str:
        constant = getattr(constant, "on_host", constant)
        if not torch.is_tensor(constant) or constant.numel() > 64:
            raise NoReference("it has a large constant or a function compiled into it")
        with hooks._disable_current_modes():
            values = self._text(constant.tolist())
        return f"torch.tensor({values}, dtype={self._text(constant.dtype)}, device=device)"

    def _text(self, given: Any) -> str:
        if isinstance(given, Value):
            return self._names[given]
        if isinstance(given, torch.SymInt):
            return str(present(given))
        if isinstance(given, torch.SymFloat | torch.SymBool):
            if given.node.hint is None:
                raise NoReference("it uses a number that was read from a tensor")
            given = given.node.hint
        if isinstance(given, list | tuple):
            return f"[{', '.join(map(self._text, given))}]"
        if isinstance(given, torch.device):
            return "device"
        if isinstance(given, float) and not math.isfinite(given):
            return f'float("{given}")'
        if isinstance(given, torch.dtype) and given in _HALVES:
            return "torch.float32"
        return given if isinstance(given, _Text) else repr(given)


class _Text(str):
    pass


def tolerance_of(call: Call, dtype: Any) -> float:
    """Return the relative error to allow in one of the kernel's results."""
    if not dtype.is_floating_point:
        return 0
    text = call.kernel.text
    is_summed = any(leaf.is_reduction() or leaf.is_template() for leaf in call.leaves)
    summing = _SUMMED if is_summed or "atomic_add" in text else _POINTWISE
    return max(summing, _rounding(dtype), _TF32 * ("ALLOW_TF32 : tl.constexpr = True" in text))


def _evaluated(form: Form, buffers: list[Buffer]) -> str:
    pairs = zip(form.views(buffers), buffers, strict=True)
    return form.formula.format(*(view + ".float()" * _is_narrow(b.dtype) for view, b in pairs))


def _is_narrow(dtype: Any) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize < 4)


def _rounded(number: float, dtype: Any) -> float:
    if dtype not in _HALVES or not math.isfinite(number):
        return number
    with hooks._disable_current_modes():
        return float(torch.tensor(number, dtype=dtype))


def _rounding(dtype: Any) -> float:
    """Return two steps of a narrow format, to one digit."""
    return float(f"{2 * torch.finfo(dtype).eps:.1g}") if _is_narrow(dtype) else 0


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in node.target.tags
