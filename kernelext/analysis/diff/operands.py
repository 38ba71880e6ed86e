"""This module says what a node computes, without any name that a compiler or the user chose."""

import re
from collections.abc import Iterator

from kernelext.model import Edge, Node, Value
from kernelext.support.wording import short_type

Settings = tuple[tuple[str, str], ...]

_REPEATS = "order of inputs"  # the detail that a jaxpr's node has if it takes one input twice

_COMMUTATIVE = {"add", "add_any", "mul", "multiply", "max", "min", "maximum", "minimum"}
_COMMUTATIVE |= {"and", "or", "xor", "and_", "or_", "eq", "ne", "logaddexp"}
_COMMUTATIVE |= {f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor")}
_LITERAL = re.compile(r"(operand|argument) [01]")
_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")
_FX_NAME = re.compile(
    r"(?:(\w+) = )?(?<![\w.])(?!(?:None|True|False|Ellipsis|torch|math|operator|inf|nan)\b)"
    r"([A-Za-z_]\w*)\b(?!\(| = )"
)
_HLO_NAME = re.compile(r"%[\w.\-$]+")
_HLO_ATTRIBUTE = re.compile(r"(\w+)=(.*?)(?=, \w+=|$)")
_DEFAULTS = re.compile(r"\(((UnspecifiedValue|None|False),? ?)*\)")  # one for each operand
_SYMBOL = re.compile(r"\b[su]\d+\b")  # PyTorch numbers a dynamic size by its input's name
_PLACE = re.compile(r"\w+ at \S+:\d+")
_NAMES = {"name", "debug_info", "kernel_idx", "constant_args_idx"}
_CLIPPED = 200  # the length at which the back ends cut a node's detail


def result_text(values: tuple[Value, ...]) -> str:
    return _SYMBOL.sub("s", ", ".join(short_type(dtype, shape) for shape, dtype in values))


def is_commutative(node: Node) -> bool:
    # Without the namespace and the overload, "aten.add.Tensor" and "aten::add" are both "add".
    bare = re.sub(r"^\w+(\.|::)", "", node.op).partition(".")[0]
    return bare in _COMMUTATIVE and all(name != "alpha" for name, _ in node.details)


def read(node: Node, language: str, line: str) -> tuple[list[Edge], Settings]:
    """Return a node's operands in order, with repeats, and all else that decides its result."""
    settings, names = list(node.details), []
    if language == "python" and line:
        found = _FX_NAME.findall(_STRING.sub("", line.partition(" = ")[2].partition(";")[0]))
        names = [name for _, name in found]
        settings = [(key, _without(names, value)) for key, value in settings]
        if keywords := [keyword for keyword, _ in found if keyword]:
            settings.append(("keywords", ", ".join(keywords)))
    elif language == "hlo":
        names = _HLO_NAME.findall(line.partition(f" {node.op}(")[2].partition(")")[0])
        settings = list(_attributes(line, node))
    elif order := dict(settings).get(_REPEATS):
        names = order.split(", ")
        settings.remove((_REPEATS, order))
    if node.opens or node.op == "triton_kernel_wrapper_mutation":
        settings = [(k, v) for k, v in settings if k not in _NAMES and not _DEFAULTS.fullmatch(v)]
        settings = [(key, _PLACE.sub("…", value)) for key, value in settings]
    if node.index:
        settings.append(("index", re.sub(r"\b[A-Za-z_]\w*", "_", node.index)))
    if node.sharding:
        settings.append(("sharding", node.sharding))
    distinct = dict.fromkeys(names)
    if len(names) > len(distinct) == len(node.inputs) and not (node.opens and line):
        edges = dict(zip(distinct, node.inputs, strict=True))
        return [edges[name] for name in names], tuple(settings)
    return list(node.inputs), tuple(settings)


def either_way(settings: Settings) -> Settings:
    """Forget which side a literal operand is on, so that `2 * x` equals `x * 2`."""
    return tuple(("operand" if _LITERAL.fullmatch(key) else key, value) for key, value in settings)


def _without(names: list[str], value: str) -> str:
    """Blank the node names that FX prints inside a list, a tuple or a slice."""
    if not value.startswith(("[", "(", "{", "slice(")):
        return value
    known = set(names)
    blanked = re.sub(r"\w+", lambda word: "_" if word[0] in known else word[0], value)
    is_list = re.fullmatch(r"[\[(](_, )*\w*,? ?[\])]?", blanked)
    return "[…]" if blanked != value and (is_list or len(value) >= _CLIPPED) else blanked


def _attributes(line: str, node: Node) -> Iterator[tuple[str, str]]:
    """Read HLO attributes from the line, as a node's are cut at a length that names affect."""
    for key, value in _HLO_ATTRIBUTE.findall(line.partition(f" {node.op}(")[2]):
        if "%" not in value:
            yield key, value
        elif key == "to_apply" and not node.opens:
            yield key, "…"
