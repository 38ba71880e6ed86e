"""This module finds an ATen operator's gradient formula in torchgen's derivatives.yaml."""

import functools
import re
from typing import Any

from kernelext.backends.torch import native_functions
from kernelext.features.op import installed
from kernelext.model.op import Rule

_FILE = "packaged/autograd/derivatives.yaml"
_ENTRY = re.compile(r"^- name: +(.*)(?:\n+ .*|\n#.*(?=\n ))*", re.MULTILINE)
_GRADIENTS = (
    "Each input's line is the C++ formula of its gradient, in which `grad` is the gradient of the "
    "output. A line for an output, such as `result`, is the rule for forward mode."
)
_AUTOMATIC = {
    "auto_element_wise": "the gradient's formula is applied to the tangent",
    "auto_linear": "the operator itself is applied to the tangent",
}


def backward(op: Any, is_composite: bool) -> Rule:
    name = op.name().removeprefix("aten::")
    if any(argument.is_out for argument in op._schema.arguments):
        note = f"{op} writes to an `out` argument, which autograd doesn't support."
        return Rule("backward", False, note=note)
    notes = [f"{op} is composite, so autograd differentiates the operators that it calls."]
    notes *= is_composite
    owner, entry = _find(name)
    if entry:
        notes += ["This formula is only for a device or layout with its own kernel."] * is_composite
        notes += [f"It shares the formula of aten.{owner}."] * (owner != name)
        notes += [
            _GRADIENTS,
            *(f"`{k}` means that {v}." for k, v in _AUTOMATIC.items() if k in entry),
        ]
    elif name.startswith("_foreach_"):
        single = name.removeprefix("_foreach_").partition(".")[0]
        notes += [f"PyTorch generates it from the formula of aten.{single}, if that has one."]
    elif name == "copy_":
        notes += ["It's written by hand in C++, as `CopyBackwards`."]
    missing = (
        f"PyTorch's derivatives.yaml has no formula for {op}, which usually means no gradient."
    )
    return Rule("backward", bool(notes), entry, " ".join(notes) or missing)


def _find(name: str) -> tuple[str, str]:
    """Return the name and text of an operator's own entry, or of the one that it shares."""
    if name in _entries():
        return name, _entries()[name][1]
    schema = native_functions.entries().get(name, "").partition("\n")[0].removeprefix("- func: ")
    stem, arguments = _signature(schema)
    # torchgen gives an in-place operator, and a view's copy, the formula of the plain one.
    stems = {stem.removesuffix("_"), stem.removesuffix("_copy")}
    for other, ((their_stem, theirs), text) in _entries().items():
        if their_stem in stems and theirs == arguments:
            return other, text
    return name, ""


@functools.cache
def _entries() -> dict[str, tuple[tuple[str, str], str]]:
    """Return each entry's signature and its unparsed text, by a name such as "add.Tensor"."""
    text = (installed.folder("torchgen") / _FILE).read_text("utf-8")
    entries, line, at = {}, 1, 0
    for match in _ENTRY.finditer(text):
        line, at = line + text.count("\n", at, match.start()), match.start()
        excerpt = f"# torchgen/{_FILE}:{line}\n{match[0]}"
        entries[match[1].partition("(")[0]] = _signature(match[1]), excerpt
    return entries


def _signature(schema: str) -> tuple[str, str]:
    """Return a schema's name without its overload, and its arguments without marks or defaults."""
    name, _, arguments = schema.rpartition(") -> ")[0].partition("(")
    return name.partition(".")[0], re.sub(r"\([^)]*\)|=(\[.*?\]|[^,]*)", "", arguments)
