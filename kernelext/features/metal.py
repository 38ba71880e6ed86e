"""`%%metal` compiles a cell to callable kernels, for the Apple GPU or else for the emulator."""

import builtins
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelext.cell.framework import is_installed, missing
from kernelext.cell.text import CellText, split_lines
from kernelext.emulators.fault import Fault
from kernelext.emulators.metal import arguments, build, diagnostics, translate
from kernelext.emulators.metal.translate import FILENAME, Signature
from kernelext.model import Finding, Source
from kernelext.model.shader import Definition, Shader
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError, first_line
from kernelext.targets import devices
from kernelext.worker import helper

_LIBRARY = "kernelext.emulators.metal.library"
_LAUNCH, _SIGNATURES = f"{_LIBRARY}:launch", f"{_LIBRARY}:signatures"
_NO_KERNEL = (
    "There is no kernel here. Write one as: "
    "kernel void name(device float* x, uint i [[thread_position_in_grid]]) { ... }"
)


@dataclass(frozen=True)
class _Code:
    text: str
    first_line: int

    @property
    def lines(self) -> dict[int, str]:
        return dict(enumerate(self.text.split("\n"), self.first_line))

    def in_cell(self, line: int) -> int:
        # A compiler reports a missing brace on a line past the end.
        return min(line + self.first_line - 1, max(self.lines))

    def error(self, message: str, line: int | None, running: str | None = None) -> UsageError:
        """Return an error that quotes the faulty line. `line` counts from the top of `text`."""
        if line is None:
            return UsageError(f"In {running}: {message}" if running else message)
        line = self.in_cell(line)
        place = f"Line {line}, in {running}" if running else f"Line {line}"
        return UsageError(f"{place}: {message}\n{line:4} | {self.lines[line].strip()[:200]}")


@dataclass(frozen=True)
class EmulatedKernel:
    """This Metal kernel is emulated on CPU tensors. Call it with an argument for each buffer.

    `threads` is the size of the grid, by default the first tensor's number of elements, and
    `group_size` is that of a threadgroup. If the launch fails, no tensor is changed.
    """

    name: str
    max_threads_per_threadgroup: int = field(repr=False)
    _code: _Code = field(repr=False)
    _tools: build.Toolchain = field(repr=False)
    thread_execution_width = 32

    def __call__(
        self,
        *values: Any,
        threads: int | tuple[int, ...] | list[int] | None = None,
        group_size: int | tuple[int, ...] | list[int] | None = None,
        arg_casts: str | dict[int, str] | None = None,
        error_buf_idx: int | None = None,
    ) -> None:
        __tracebackhide__ = True
        import torch

        call = arguments.prepare(values, threads, group_size, arg_casts, error_buf_idx)
        try:
            changed = helper.call(_LAUNCH, self._code.text, self.name, call, self._tools)
        except Fault as fault:
            raise self._code.error(fault.message, fault.line, self.name) from None
        for value, bound in zip(values, call.arguments, strict=True):
            pairs = zip(value, bound, strict=True) if isinstance(bound, list) else [(value, bound)]
            for tensor, buffer in pairs:
                if buffer.memory in changed and not buffer.from_python:
                    torch.autograd.graph.increment_version(tensor)
        for memory, data in changed.items():
            call.memories[memory][:] = data


def compile_shader(
    cell: CellText, as_text: bool = False, namespace: Mapping[str, Any] | None = None
) -> Shader:
    """Compile a cell, binding nothing. Refuse a kernel that would hide a `namespace` variable."""
    __tracebackhide__ = True
    code = _Code("\n".join(split_lines(cell.code)), cell.first_line)
    if not code.text:
        raise UsageError(_NO_KERNEL)
    if not is_installed("torch"):
        raise Unavailable(missing("torch"))
    emulated = "mps" not in devices.kinds("torch")
    progress.step("Compiling Metal")
    try:
        functions, signatures = _for_emulator(code) if emulated else _for_apple(code)
    except Fault as fault:
        raise code.error(fault.message, fault.line) from None
    if not functions:
        raise UsageError(_NO_KERNEL)
    found = {signature.name: signature for signature in signatures}
    findings = []
    for name in functions if namespace is not None else ():
        line = found[name].lines[0] if name in found else None
        if namespace and name in namespace and not _is_kernel(namespace[name]):
            raise code.error(
                f"This kernel would replace your {type(namespace[name]).__name__} `{name}`. "
                f"Rename it, or first run: del {name}",
                line,
            )
        if hasattr(builtins, name):
            message = f"`{name}` now hides Python's own. To get that back: del {name}"
            findings.append(Finding("shadowed", line and code.in_cell(line), message))
    definitions = [_definition(name, found.get(name), code) for name in functions]
    source = Source("", tuple(code.lines.items()))
    shader = Shader(source, definitions, functions, emulated, tuple(findings))
    shader.as_text = as_text
    return shader


Compiled = tuple[dict[str, Callable[..., None]], list[Signature]]


def _for_emulator(code: _Code) -> Compiled:
    tools = build.toolchain()
    found = helper.call(_SIGNATURES, code.text, tools)
    return {s.name: EmulatedKernel(s.name, s.most_threads, code, tools) for s in found}, found


def _for_apple(code: _Code) -> Compiled:
    import torch

    # torch passes the text on as ASCII, after pasting its headers in, which would move our lines.
    text = code.text.encode("ascii", "replace").decode()
    lines = [f'#line 1 "{FILENAME}"']
    for number, line in enumerate(text.split("\n"), 1):
        directive = re.match(r"\s*#\s*(include|else|elif|endif)\b(?!.*(\\$|/\*))", line)
        lines += ['#line 1 "header"'] if directive and directive[1] == "include" else []
        lines += [line, f'#line {number + 1} "{FILENAME}"'] if directive else [line]
    try:
        library = torch.mps.compile_shader("\n".join(lines))
    except SyntaxError as error:
        raise diagnostics.first_error(str(error), "Apple's compiler") from None
    found = translate.signatures_as_written(text)
    first_lines = {signature.name: signature.lines[0] for signature in found}
    names = sorted(dir(library), key=lambda name: first_lines.get(name, len(lines)))
    functions = {}
    for name in names:
        try:
            functions[name] = getattr(library, name)
        except RuntimeError as error:  # such as for too much threadgroup memory
            message = f"Metal can't make a pipeline of `{name}`. {first_line(error)}"
            raise Fault("invalid", message, first_lines.get(name)) from None
    return functions, found


def _is_kernel(value: object) -> bool:
    return type(value).__name__ in (EmulatedKernel.__name__, "_mps_MetalKernel")


def _definition(name: str, signature: Signature | None, code: _Code) -> Definition:
    if signature is None:  # made by a macro, which only Apple's compiler has expanded
        return Definition(name, None, range(0))
    first, last = map(code.in_cell, signature.lines)
    buffers = tuple((p.type, p.name) if p else ("unused", "_") for p in signature.buffers)
    function = signature.function if signature.function != name else None
    return Definition(name, buffers, range(first, last + 1), function)
