"""This module makes up values for a kernel's inputs, which suit the operations that use them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch.editing.helper.call import Buffer, Call, present
from kernelext.backends.torch.editing.helper.holders import Forms
from kernelext.backends.torch.editing.helper.values import Value, values_in

# By operator, the argument that must lie between 0 and 1 for the result to be finite and calm.
_FRACTIONS = dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"), 0)
_FRACTIONS |= dict.fromkeys(("acos", "asin", "atanh", "erfinv", "logit", "lgamma", "digamma"), 0)
_FRACTIONS |= dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), 1)
_NEVER_NEGATIVE = ("exp", "exp2", "abs", "sigmoid", "var", "var_mean", "prepare_softmax_online")
_ALONG_DIM = ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max")
_IGNORED = -100  # the label that a loss skips, and so never uses as an index
_FARTHEST = 40  # floats that are larger would overflow in an exponential
_SMALL = 8  # integers that index nothing are below this


class Domain(NamedTuple):
    """Floats lie a little inside `low` and `high`. Integers reach from `low` to below `high`."""

    low: int
    high: int
    distinct: int | None = None  # the axis along which no index repeats, or -1 for all of them
    source: str = ""  # an expression for valid values, where a range can't describe them


def expressions(call: Call, forms: Forms) -> dict[Buffer, str]:
    """Return, for each buffer, an expression that draws its values from `generator`."""
    domains, limits = _domains(call, forms)
    drawn = {buffer: _drawn(buffer, domains.get(buffer)) for buffer in call.buffers}
    for buffer, limit in limits:
        domain = domains.get(buffer)
        is_free = not domain or (domain.distinct is None and not domain.source)
        is_valid = not domain or domain.low <= limit < domain.high or limit == _IGNORED
        if is_free and is_valid and not buffer.is_number and _holds(buffer.dtype, limit):
            often = f"torch.rand({buffer.layout.size}, generator=generator) < 0.2"
            drawn[buffer] = f"({drawn[buffer]}).masked_fill({often}, {limit})"
    return drawn


def _holds(dtype: Any, limit: float) -> bool:
    if dtype.is_floating_point:
        return 1 < abs(limit) <= _FARTHEST
    return dtype != torch.bool and torch.iinfo(dtype).min <= limit <= torch.iinfo(dtype).max


def _drawn(buffer: Buffer, domain: Domain | None) -> str:
    size = buffer.layout.size
    if buffer.is_number:
        low = domain.low if domain else 0
        return repr(low + 0.75 if buffer.dtype.is_floating_point else max(low, 1))
    if buffer.dtype == torch.bool:
        return f"torch.rand({size}, generator=generator) < 0.5"
    if buffer.dtype.is_floating_point and domain:
        return f"torch.rand({size}, generator=generator) * 0.8 + {domain.low + 0.1}"
    if buffer.dtype.is_floating_point:
        return f"torch.randn({size}, generator=generator)"
    is_narrow = buffer.dtype.itemsize == 1
    low, high, axis, source = domain or Domain(-256 * is_narrow, 256 if is_narrow else _SMALL)
    if source:
        return f"{source}.reshape({size})"
    low, high = max(low, torch.iinfo(buffer.dtype).min), min(high, torch.iinfo(buffer.dtype).max)
    if axis is not None and math.prod(size) <= high:
        return f"torch.randperm({high}, generator=generator)[:{math.prod(size)}].reshape({size})"
    if axis is not None and axis < len(size) and size[axis] <= high:
        wider = list(size)
        wider[axis] = high
        shuffled = f"torch.rand({wider}, generator=generator).argsort({axis})"
        return f"{shuffled}.narrow({axis}, 0, {size[axis]})"
    return f"torch.randint({low}, {max(high, low + 1)}, {size}, generator=generator)"


def _domains(call: Call, forms: Forms) -> tuple[dict[Buffer, Domain], list[tuple[Buffer, float]]]:
    """Follow what each fused operation asks of its arguments back to the kernel's inputs.

    This also returns the values that an input must sometimes have, to reach a comparison's limit.
    """

    def inputs(value: Value) -> list[Buffer]:
        for form in forms.get(value, ()):
            read = (call.buffer(name) for name in form.names if name not in call.computed)
            buffers = [buffer for buffer in read if buffer]
            if form.role == "value" and len(buffers) == len(form.names):
                return buffers
        return []

    computed = set(call.computed)
    pending = [v for v, own in forms.items() if any(computed & set(form.names) for form in own)]
    origins = (Value.of(node) for leaf in call.leaves for node in sorted(leaf.node.origins))
    pending += [each for each in origins if each.is_foreach or "foreach" not in each.op]
    fused: dict[Value, None] = {}
    found: dict[Buffer, Domain] = {}
    while pending:
        if (value := pending.pop()) in fused:
            continue
        if held := inputs(value):
            if value.op.startswith("var") and not value.at:  # sums of squares, and counts
                found |= dict.fromkeys(held[-2:], Domain(0, 1))
            elif value.op == "prepare_softmax_online" and value.at:  # sums of exponentials
                found[held[-1]] = Domain(0, 1)
        elif value.op:
            fused[value] = None
            pending += values_in(value.args)
    asked = [each for value in fused for each in _asked(value)]
    seen = set()
    while asked:
        value, domain = asked.pop()
        if isinstance(value, Value) and (value, domain) not in seen:
            seen.add((value, domain))
            if held := inputs(value):
                found |= {b: _within(domain, found.get(b, domain)) for b in held}
            elif value in fused:
                asked += _passed_on(value, domain)
    limits = []
    for value, limit in (each for own in fused for each in _limits(own)):
        while not inputs(value) and value in fused and _keeps_size(value):
            value = value.args[0]
        limits += [(buffer, limit) for buffer in inputs(value)]
    return found, list(dict.fromkeys(limits))


def _limits(value: Value) -> Iterator[tuple[Value, float]]:
    name, args = _plain(value)
    if name in _COMPARISONS and isinstance(args[0], Value):
        for limit in (each for each in args[1:] if type(each) in (int, float)):
            # Well past it, so that rounding can't put an element on either side.
            yield args[0], 2 * limit if args[0].is_float else int(limit)


def _keeps_size(value: Value) -> bool:
    is_cast = value.op in ("convert_element_type", "clone", "clamp_min")
    is_same = is_cast or getattr(value.node.target, "is_view", False)
    is_kept = is_same or (value.op == "add" and value.is_float)
    return is_kept and isinstance(value.args[0], Value)


def _within(a: Domain, b: Domain) -> Domain:
    distinct = b.distinct if a.distinct is None else a.distinct
    return Domain(max(a.low, b.low), min(a.high, b.high), distinct, a.source or b.source)


def _plain(value: Value) -> tuple[str, list[Any]]:
    """Return the name and arguments of the plain operator that this one is a variant of."""
    name = value.op.removeprefix("_foreach_").removeprefix("_unsafe_").removeprefix("masked_")
    args = [x[0] if value.is_foreach and isinstance(x, list) else x for x in value.args]
    return name.removesuffix("_"), args


def _asked(value: Value) -> Iterator[tuple[Any, Domain]]:
    """Yield what one operation asks of its arguments."""
    name, args = _plain(value)
    is_root = name == "pow" and not (isinstance(args[1], int | float) and args[1] in range(9))
    if name in _FRACTIONS or is_root or name == "addcdiv":
        for each in values_in(args[_FRACTIONS.get(name, 0 if is_root else 2)]):
            yield each, Domain(0, 1) if each.is_float else Domain(1, _SMALL)
    elif re.fullmatch(r"bitwise_\w+|__[lr]shift__", name) and value.example.dtype != torch.bool:
        yield args[0], Domain(-(2**31), 2**31)  # packed numbers use every bit
        yield (args[1] if "shift" in name else None), Domain(0, _SMALL)
    elif name == "acosh":
        yield args[0], Domain(1, 2)
    elif name == "embedding":
        yield args[1], Domain(0, args[0].shape[0])
    elif name in _ALONG_DIM:
        shape = args[0].shape or (1,)
        overwrites = name == "scatter" and not value.argument("reduce")
        yield args[2], Domain(0, shape[args[1]], args[1] % len(shape) if overwrites else None)
    elif name in ("index", "index_put", "index_put_accumulate"):
        overwrites = name == "index_put" and not value.argument("accumulate")
        for index, size in zip(value.argument("indices"), args[0].shape, strict=False):
            yield index, Domain(0, size, -1 if overwrites else None)
    elif name == "_low_memory_max_pool_offsets_to_indices":
        yield args[0], Domain(0, math.prod(args[1]), source=_pooled(*args))
    elif name == "inductor_lookup_seed":
        yield args[0], Domain(0, 2**62)
    elif name == "eq" and len(values_in(args)) == 2:  # as a one-hot encoding compares with a range
        for each, other in (args, args[::-1]):
            if count := _range_length(other):
                yield each, Domain(0, count)


def _pooled(offsets: Value, window: Any, sizes: Any, stride: Any, padding: Any, gaps: Any) -> str:
    """Take a max pool's offsets from a real one, since none may point into its padding."""
    whole = (*offsets.shape[: -len(sizes)], *map(present, sizes))
    axes = zip(whole[-len(sizes) :], window, stride, padding, gaps, strict=True)
    floors = tuple((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes)
    settings = (window, stride, padding, gaps, floors != offsets.shape[-len(sizes) :])
    arguments = ", ".join([f"torch.randn({whole}, generator=generator)", *map(str, settings)])
    return f"torch.ops.prims._low_memory_max_pool_with_offsets({arguments})[1]"


def _passed_on(value: Value, domain: Domain) -> list[tuple[Any, Domain]]:
    """Return what an operation's arguments must be, for its result to lie in a domain."""
    name, args = _plain(value)
    operands = values_in(args[1:] if name == "where" else args)
    if not torch.is_tensor(value.example) or name in _NEVER_NEGATIVE:
        return []
    if value.is_float:
        is_square = args[1:2] == [2] if name == "pow" else name == "mul" and args[0] == args[1]
        if is_square:
            return []
        if name == "convert_element_type" and not args[0].is_float:
            return [(args[0], Domain(1, _SMALL))]
        return [(each, domain) for each in operands if each.is_float]
    if name in ("gather", "index", "embedding", "index_select"):
        operands = operands[:1]
    numbers = [each for each in args[:2] if type(each) is int]
    high = domain.high
    if name == "add":
        known = [*numbers, *(n - 1 for n in map(_range_length, operands) if n)]
        high = high - max(known[0], 0) if known else (high + 1) // 2
    elif name == "mul":
        high = -(-high // max(numbers[0], 1)) if numbers else math.isqrt(high)
    elif name == "cumsum":
        high = min(high, 2)
    elif name == "sub" and numbers:
        domain, high = domain._replace(low=domain.low + numbers[0]), high + numbers[0]
    return [(each, domain._replace(high=high)) for each in operands if not each.is_float]


def _range_length(value: Value) -> int | None:
    """Return the length of the range that a value is a view of, if it is one."""
    while getattr(value.node.target, "is_view", False):
        value = value.args[0]
    return value.shape[0] if value.op == "iota" else None
