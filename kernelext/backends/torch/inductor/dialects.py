"""This module reads a kernel's source and launch size, as each of Inductor's back ends has them."""

import ast
import importlib.util
import math
import re
from typing import Any

import torch

from kernelext.model import Kernel, Launch

_METAL_BYTES = {"bool": 1, "char": 1, "uchar": 1, "short": 2, "half": 2, "bfloat": 2, "long": 8}
_SIZE = re.compile(r" {4,}(\w+numel|ps\d+) = ([^:]*s\d.*)")
_ARITHMETIC = {"math": math, "max": max, "min": min}
_THREADGROUP = re.compile(
    r"^\s*threadgroup (?:\S+::)?([a-z]+)(\d?) \w+(?:\[(\d+)\])?;", re.MULTILINE
)


def source(language: str, name: str, written: str) -> tuple[str, int]:
    """Return the text to show, and how many lines were dropped from its top."""
    text = re.sub(r"(Placeholder\.)?(KERNEL|DESCRIPTIVE)_NAME", name, written)
    if language == "metal":  # which is written inside a call of compile_mps_shader
        lines = text[: text.rindex("''')")].rstrip().split("\n")[1:]
        indent = len(lines[0]) - len(lines[0].lstrip())
        text = "\n".join(line[indent:] for line in lines)
        # torch 2.11 names the library, and every kernel alike.
        function = name if name.startswith("generated_kernel") else "generated_kernel"
        return text.replace("void generated_kernel(", f"void {function}("), 1
    text = text.replace("#pragma CMT", "#")
    return text.strip("\n"), len(text) - len(text.lstrip("\n"))


def launch(kernel: Kernel, lines: list[str], symbols: dict[str, int]) -> Launch | None:
    """Read the call on the last of the wrapper's `lines`, with each symbol at its present value."""
    if kernel.language == "cpp":
        return Launch((torch.get_num_threads() if "omp parallel" in kernel.text else 1,))
    known = dict(symbols)
    for match in filter(None, map(_SIZE.fullmatch, lines if symbols else ())):
        known[match[1]] = _value(ast.parse(match[2], mode="eval").body, known)
    statement = ast.parse(lines[-1].strip()).body[0]
    call = next(node for node in ast.walk(statement) if isinstance(node, ast.Call))
    if kernel.language == "triton":
        if not importlib.util.find_spec("triton"):  # its block sizes are chosen as it is imported
            return None
        from kernelext.backends.torch.triton.source import launch

        return launch(kernel.text, [_value(argument, known) for argument in call.args])
    values = {keyword.arg: _value(keyword.value, known) for keyword in call.keywords}
    sizes = {
        name: tuple(value) if isinstance(value, list) else (value,)
        for name, value in values.items()
        if isinstance(value, int | list)
    }
    shared = sum(
        _METAL_BYTES.get(scalar, 4) * {"": 1, "2": 2}.get(lanes, 4) * int(count or 1)
        for scalar, lanes, count in _THREADGROUP.findall(kernel.text)
    )
    return Launch(sizes["threads"], sizes.get("group_size"), shared) if "threads" in sizes else None


def _value(expression: ast.expr, known: dict[str, Any]) -> Any:
    """Work out a size in the wrapper. Anything else, or a size that depends on data, is None."""
    names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
    if any(known.get(name) is None for name in names - _ARITHMETIC.keys()):
        return None
    return eval(ast.unparse(expression), dict(_ARITHMETIC), known)
