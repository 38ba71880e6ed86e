"""This module works out the addresses that one program of a compiled Triton kernel reaches.

It runs the integer arithmetic of the kernel's GPU IR on NumPy arrays. A number that can't be known,
such as a pointer or a loaded index, is a huge random one. Sums and products keep the differences
between such numbers exact, so two addresses come out close only if they are close whatever the
unknowns are. Any other operation on an unknown gives another, which is the same for the same
operands.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelext.backends.torch.triton.ttgir import VALUE, Module, Operation, Region, item_bytes

Array = NDArray[np.int64]

HUGE = 2**40  # no known number is this large, and a random one almost always is
TURNS = 4  # how many of a loop's first iterations are followed

# By each operation that reaches memory: its kind, and how it moves the data.
MEMORY = {
    "load": ("load", None),
    "store": ("store", None),
    "atomic_rmw": ("atomic", None),
    "atomic_cas": ("atomic", None),
    "async_copy_global_to_local": ("load", "async copy"),
    "buffer_load": ("load", None),
    "buffer_load_to_local": ("load", "async copy"),
    "buffer_store": ("store", None),
    "buffer_atomic_rmw": ("atomic", None),
    "buffer_atomic_cas": ("atomic", None),
    "async_tma_copy_global_to_local": ("load", "TMA"),
    "async_tma_gather": ("load", "TMA"),
    "async_tma_copy_local_to_global": ("store", "TMA"),
    "async_tma_scatter": ("store", "TMA"),
    "async_tma_reduce": ("atomic", "TMA"),
}
_RING: dict[str, Callable[..., Any]] = {"addi": np.add, "subi": np.subtract, "muli": np.multiply}
_EXACT: dict[str, Callable[..., Any]] = {
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # it rounds towards zero
    "divui": np.floor_divide,
    "remsi": np.fmod,
    "remui": np.fmod,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": np.right_shift,
    "minsi": np.minimum,
    "minui": np.minimum,
    "maxsi": np.maximum,
    "maxui": np.maximum,
    "absi": np.abs,
    "extui": np.positive,
    "trunci": np.positive,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNCHANGED = {"splat", "broadcast", "convert_layout", "extsi", "bitcast", "index_cast"}
_UNCHANGED |= {"int_to_ptr", "ptr_to_int", "reinterpret_tensor_descriptor"}
_FLOAT = re.compile(r"(^|(?<!desc<)tensor<[\dx]*)b?f\d")


class Value(NamedTuple):
    array: Array  # it may have to be broadcast to the value's shape
    buffers: frozenset[str] = frozenset()  # the arguments that it may point into


class Visit(NamedTuple):
    """A Visit is one execution of an operation that reaches memory."""

    operation: Operation
    buffers: frozenset[str]
    addresses: Array
    active: NDArray[np.bool_]  # an element whose mask isn't known is taken to be active
    item_bytes: int


def is_known(array: Array) -> NDArray[np.bool_]:
    return (array > -HUGE) & (array < HUGE)


def visits(
    module: Module, scalars: Mapping[str, int], program: Sequence[int], grid: Sequence[int]
) -> list[Visit]:
    """Follow one program. Ids and sizes that `program` and `grid` lack are unknown."""
    machine = _Machine(module, program, grid)
    functions = (each for each in module.walk() if each.name == "tt.func")
    body = next(each for each in functions if "public" in each.text).regions[0]
    for argument in re.split(r"(?=%[\w.$-]+: )", body.header)[1:]:
        name, _, rest = argument.partition(": ")
        label = named[1] if (named := re.search(r'loc\("([^"]*)"\(', rest)) else name[1:]
        array = np.array(scalars[label]) if label in scalars else machine.unknown()
        machine.values[name] = Value(array, frozenset([label] * rest.startswith("!tt.")))
    with np.errstate(all="ignore"):  # unknowns overflow on purpose
        machine.run(body, True)
    return machine.visits


class _Machine:
    def __init__(self, module: Module, program: Sequence[int], grid: Sequence[int]) -> None:
        self.values: dict[str, Value] = {}  # one that is missing is unknown
        self.visits: list[Visit] = []
        self._module, self._random = module, np.random.default_rng(0)
        self._launch = {
            name: [*map(np.array, known), *self.unknown((3,))]
            for name, known in (("get_program_id", program), ("get_num_programs", grid))
        }

    def unknown(self, shape: tuple[int, ...] = ()) -> Array:
        return self._random.integers(-(2**63), 2**63 - 1, shape)

    def run(self, region: Region, live: bool) -> list[Value | None]:
        """Run a region, and return what it yields. One that isn't `live` reaches no memory."""
        results: Sequence[Value | None]
        for operation in region.operations:
            name = operation.name.rpartition(".")[2]
            if name in ("yield", "warp_yield", "condition"):
                return [self.values.get(each) for each in operation.operands]
            if name in MEMORY:
                results = [self._access(name, operation, live)]
            elif operation.regions or name == "call":
                results = self._control(name, operation, live)
            elif name == "tensormap_create":  # it writes a descriptor of its second operand
                self._bind(operation.operands[:1], [self.values.get(operation.operands[1])])
                results = []
            else:
                results = [None if _FLOAT.search(operation.types) else self._pure(name, operation)]
            self._bind(operation.results, results)
        return []

    def _bind(self, names: Sequence[str], values: Sequence[Value | None]) -> None:
        for at, name in enumerate(names):
            if (value := values[at] if at < len(values) else None) is None:
                self.values.pop(name, None)
            else:
                self.values[name] = value

    def _get(self, name: str, shape: tuple[int, ...] = ()) -> Value:
        return self.values[name] if name in self.values else Value(self.unknown(shape))

    def _pure(self, name: str, operation: Operation) -> Value | None:
        text, types = operation.text, operation.types
        if name == "constant":
            number = re.fullmatch(r" (?:dense<)?(-?\d+|true|false)>?", text)
            spelled = number and {"true": "1", "false": "0"}.get(number[1], number[1])
            return Value(np.array(int(spelled))) if spelled else None
        if name == "make_range":
            end, start = map(int, re.findall(r"= (-?\d+)", text))
            return Value(np.arange(start, end))
        if name in self._launch:
            return Value(self._launch[name]["xyz".index(text.strip()[0])])
        shape = operation.shapes[0] if operation.shapes and name != "splat" else ()
        if name == "cmpi":
            predicate = text.split()[0].rstrip(",")
            name, is_unsigned = predicate[-2:], predicate[0] == "u"
        else:
            is_unsigned = name.endswith("ui")
        reshapes = name in ("expand_dims", "trans", "reshape") and "allow_reorder" not in text
        if not (reshapes or name in (*_UNCHANGED, *_RING, *_EXACT, "addptr", "select")):
            return None
        given = [self._get(each, shape) for each in operation.operands]
        arrays = [each.array for each in given]
        if name in _UNCHANGED:
            return given[0]
        if name == "addptr":
            return Value(arrays[0] + arrays[1] * _pointee_bytes(types), given[0].buffers)
        if name == "select":
            return _chosen(arrays[0], given[1], given[2])
        if reshapes:
            whole = np.broadcast_to(arrays[0], shape)
            if order := re.search(r"array<i32: ([\d, ]+)>", text):
                return Value(whole.transpose([*map(int, order[1].split(","))]), given[0].buffers)
            return Value(whole.reshape(operation.shapes[-1]), given[0].buffers)
        result = _RING[name](*arrays) if name in _RING else _exact(name, arrays, is_unsigned)
        return Value(_wrapped(result, types))

    def _control(self, name: str, operation: Operation, live: bool) -> Sequence[Value | None]:
        operands, regions = operation.operands, operation.regions
        if name == "for":
            return self._loop(operation, live)
        if name == "if":
            condition = self._get(operands[0]).array
            taken = bool(condition != 0), bool(condition != 1)
            sides = [self.run(each, live and on) for each, on in zip(regions, taken, strict=False)]
            if is_known(condition):
                return sides[not taken[0]] if operation.results else []
            return (
                [a and b and _chosen(condition, a, b) for a, b in zip(*sides, strict=True)]
                if operation.results
                else []
            )
        if name == "while":
            return self._while(operation, live)
        given = [self.values.get(each) for each in operands]
        if name == "call":
            callee = operation.text.partition("(")[0].strip() + "("
            regions = next(
                each.regions
                for each in self._module.walk()
                if each.name == "tt.func" and callee in each.text
            )
        outer, results = self.values, []
        for region in regions:  # a function, a reduction's body, or a specialized warp's code
            self.values = dict(outer)
            if name in ("call", "warp_specialize"):
                self._bind(re.findall(rf"({VALUE}): ", region.header), given)
            results.append(self.run(region, live))
        self.values = outer
        return results[0] if name == "warp_specialize" else []

    def _loop(self, operation: Operation, live: bool) -> Sequence[Value | None]:
        index, *names = operation.operands
        start, end, step = (self._get(each).array for each in names[:3])
        history = [[self.values.get(each) for each in names[4::2]]]
        for turn in range(TURNS):
            left = end - start - turn * step
            is_over = bool(is_known(left) and left <= 0)
            if is_over and turn:
                return history[-1] if end - start > 0 else history[0]
            self._bind([index, *names[3::2]], [Value(start + turn * step), *history[-1]])
            history.append(self.run(operation.regions[0], live and not is_over))
        return [self._later(each) for each in zip(*history, strict=True)]

    def _while(self, operation: Operation, live: bool) -> Sequence[Value | None]:
        before, after = operation.regions
        carried, history = [self.values.get(each) for each in operation.operands[1::2]], []
        for _ in range(TURNS):
            self._bind(operation.operands[::2], carried)
            condition, *passed = self.run(before, live)
            history.append(passed)
            live = live and not (condition and condition.array == 0)
            # The body's first line names its arguments.
            first, *rest = after.operations
            self._bind(first.results * (first.name == "block"), passed)
            carried = self.run(
                Region("", rest if first.name == "block" else after.operations), live
            )
        return [self._later(each) for each in zip(*history, strict=True)]

    def _later(self, history: Sequence[Value | None]) -> Value | None:
        """Return a loop's variable after any number of turns, if all its elements move together."""
        known = [each for each in history if each]
        if len(known) < len(history):
            return None
        moves = [each.array - known[0].array for each in known]
        is_rigid = all((move == move.flat[0]).all() for move in moves)
        shape = () if is_rigid else np.broadcast_shapes(*(move.shape for move in moves))
        buffers = frozenset().union(*(each.buffers for each in known))
        return Value(known[0].array + self.unknown(shape), buffers)

    def _access(self, name: str, operation: Operation, live: bool) -> Value | None:
        text, types = re.sub(rf"stride = {VALUE}", "", operation.text), operation.types
        shape = operation.shapes[0] if operation.shapes and "tma" not in name else ()
        if "tma" in name:
            named = re.search(rf"({VALUE})\[", text)
            pointer, size, mask = self._get(named[1] if named else ""), 0, None
        elif offsets := re.search(rf"({VALUE})\[({VALUE})\](?:(?:,| mask =) ({VALUE}))?", text):
            element = re.search(r"[<x](b?[fi]\d\w*)[>,]", types)
            assert element, types
            base, size, mask = self._get(offsets[1]), item_bytes(element[1]), offsets[3]
            pointer = Value(base.array + self._get(offsets[2], shape).array * size, base.buffers)
        else:
            operands = operation.operands
            pointer, size = self._get(operands[0], shape), _pointee_bytes(types)
            at = {"load": 1, "store": 2, "atomic_rmw": 2}.get(name, len(operands))
            mask = next(iter(re.findall(rf"mask ({VALUE})", text) or operands[at:]), None)
        flags = self._get(mask, shape).array if mask else np.array(1)
        addresses, active = (
            np.broadcast_to(a, shape) for a in (pointer.array, (flags != 0) & live)
        )
        self.visits.append(Visit(operation, pointer.buffers, addresses, active, size))
        if MEMORY[name] != ("load", None) or re.search(r"[<x]b?f\d", types):
            return None
        return Value(_mixed(f"load {len(self.visits)}", [addresses, flags]))


def _pointee_bytes(types: str) -> int:
    pointee = re.search(r"!tt\.ptr<(!tt\.ptr|\w+)", types)
    assert pointee, types
    return 8 if pointee[1] == "!tt.ptr" else item_bytes(pointee[1])


def _exact(name: str, arrays: list[Array], is_unsigned: bool) -> Array:
    known = np.array(True)
    for array in arrays:
        known = known & is_known(array) & ((array >= 0) | (not is_unsigned))
    if name == "andi":  # a mask that is off stays off, whatever it is joined with
        known = known | (arrays[0] == 0) | (arrays[1] == 0)
    result = np.asarray(_EXACT[name](*arrays), np.int64)
    return result if known.all() else np.where(known, result, _mixed(name, arrays))


def _wrapped(array: Array, types: str) -> Array:
    """Make known numbers overflow as the result's type does."""
    bits = int(re.findall(r"(?:^|[x ])i(\d+)", types)[-1])
    if bits == 64:
        return np.asarray(array)
    half = 1 << bits - 1
    wrapped = array & 1 if bits == 1 else (array + half) % (2 * half) - half
    return np.where(is_known(array), wrapped, array)


def _chosen(condition: Array, yes: Value, no: Value) -> Value:
    # An unknown condition is a factor, so that choosing between two rows keeps each row's shape.
    array = no.array + condition * (yes.array - no.array)
    return Value(np.asarray(array), yes.buffers | no.buffers)


def _mixed(name: str, arrays: Sequence[Array]) -> Array:
    """Return an unknown for each element, which depends on nothing but the name and operands."""
    state = np.array(zlib.crc32(name.encode()), np.uint64)
    for array in arrays:
        state = state + np.asarray(array).astype(np.uint64)
        for _ in range(2):
            state = (state ^ (state >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(state).astype(np.int64)
