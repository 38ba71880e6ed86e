"""Turns each stage's debug information into kernel lines, and takes it out of the text.

Code that was inlined from Triton's library belongs to the line of the kernel that called it.
"""

import functools
import re
from collections.abc import Iterable

FILENAME = "inductor_kernel.py"

# A stage's text, and for each of its lines the line of the kernel that it came from.
Located = tuple[str, dict[int, int]]

_OWN_LINE = re.compile(rf'{FILENAME}"?:(\d+)')
_MLIR_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


def _numbered(lines: Iterable[tuple[str, int | None]]) -> Located:
    kept = list(lines)
    text = "\n".join(line.rstrip().expandtabs() for line, _ in kept)
    return text, {n: at for n, (_, at) in enumerate(kept, 1) if at}


def mlir(text: str) -> Located:
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    @functools.cache
    def line_of(location: str) -> int | None:
        if own := _own_line(location):
            return own
        # In `callsite(callee at caller)` the innermost of our own lines is wanted.
        return next(
            filter(None, (line_of(aliases[a]) for a in re.findall(r"#loc\d*", location))), None
        )

    def located(line: str) -> tuple[str, int | None]:
        found = _MLIR_LOCATION.findall(line)
        is_operation = (
            found and not line.lstrip().startswith(("}", "tt.func"))
        ) or line.lstrip().startswith("})")
        return _MLIR_LOCATION.sub("", line), line_of(found[-1]) if found and is_operation else None

    return _numbered(
        located(line) for line in text.splitlines() if line and not line.startswith("#loc")
    )


def llvm(text: str) -> Located:
    metadata = dict(re.findall(r"^(!\d+) = (.*)$", text, re.MULTILINE))

    def field(node: str, name: str) -> str | None:
        match = re.search(rf"\b{name}: (!?\d+)", metadata.get(node, ""))
        return match[1] if match else None

    @functools.cache
    def line_of(node: str) -> int | None:
        file = field(field(node, "scope") or "", "file")
        if FILENAME in metadata.get(file or "", ""):
            return int(field(node, "line") or 0)
        return line_of(caller) if (caller := field(node, "inlinedAt")) else None

    def located(line: str) -> tuple[str, int | None]:
        match = re.search(r",? !dbg (!\d+)", line)
        at = line_of(match[1]) if match and line.startswith(" ") else None
        return line.replace(match[0], "") if match else line, at

    code = (line for line in text.rstrip().splitlines() if not line.startswith("!"))
    return _numbered(map(located, code))


def assembly(text: str) -> Located:
    """PTX or AMDGCN, where a `.loc` directive's comment spells out the chain of inlined calls."""
    lines: list[tuple[str, int | None]] = []
    current, in_debug_section = None, False
    for line in text.splitlines():
        word = next(iter(line.split()), "")
        if word in (".section", ".text", ".amdgpu_metadata"):
            in_debug_section = ".debug_" in line
        if word == ".loc":
            current = _own_line(line)
        elif not (in_debug_section or word == ".file" or re.fullmatch(r"(\$L__|\.L)tmp\d+:", word)):
            is_instruction = line[:1].isspace() and word and word[0] not in "./;-{}"
            current = None if word.startswith((".Lfunc_end", "$L__func_end")) else current
            lines.append((line, current if is_instruction else None))
    return _numbered(lines)


def sass(text: str, ptx: str) -> Located:
    """SASS's own line table forgets who called inlined code, so go by way of the PTX's lines."""
    origins, current = {}, None
    for number, line in enumerate(ptx.split("\n"), 1):
        if line.split()[:1] == [".loc"]:
            current = _own_line(line)
        origins[number] = current
    lines: list[tuple[str, int | None]] = []
    for line in text.strip("\n").splitlines():
        if position := re.match(r'\s*//## File ".*", line (\d+)', line):
            current = origins.get(int(position[1]))
        else:
            computes = re.match(r"\s+/\*\w+\*/\s+(?!NOP|EXIT|BRA)\S", line)
            lines.append((line.removeprefix("        "), current if computes else None))
    return _numbered(lines)


def _own_line(text: str) -> int | None:
    return int(own[1]) if (own := _OWN_LINE.search(text)) else None
