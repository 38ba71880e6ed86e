"""This module turns each Triton stage's debug information into links to the kernel's lines.

Code that was inlined from Triton's library belongs to the line of the kernel that called it.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath

FILENAME = "inductor_kernel.py"

# A stage's text, and for each of its lines the line of the kernel that it came from.
Located = tuple[str, dict[int, int]]

_DIRECTIVE = re.compile(r"\s*\.loc\s+(\d+ \d+ \d+)(?:.*inlined_at (\d+ \d+ \d+))?")
MLIR_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


def _numbered(lines: Iterable[tuple[str, int | None]]) -> Located:
    kept = list(lines)
    text = "\n".join(line.rstrip().expandtabs() for line, _ in kept)
    return text, {n: at for n, (_, at) in enumerate(kept, 1) if at}


def mlir(text: str, filename: str = FILENAME) -> Located:
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    @functools.cache
    def line_of(location: str) -> int | None:
        if own := own_line(location, filename):
            return own
        # In `callsite(callee at caller)` the innermost of our own lines is wanted.
        lines = (line_of(aliases[alias]) for alias in re.findall(r"#loc\d*", location))
        return next(filter(None, lines), None)

    def located(line: str) -> tuple[str, int | None]:
        found = MLIR_LOCATION.findall(line)
        is_operation = not re.match(r"\s*(\}(?!\))|tt\.func)", line)
        return MLIR_LOCATION.sub("", line), line_of(found[-1]) if found and is_operation else None

    code = (line for line in text.splitlines() if line and not line.startswith("#loc"))
    return _numbered(map(located, code))


def llvm(text: str, filename: str = FILENAME) -> Located:
    metadata = dict(re.findall(r"^(!\d+) = (.*)$", text, re.MULTILINE))

    def field(node: str, name: str) -> str | None:
        match = re.search(rf"\b{name}: (!?\d+)", metadata.get(node, ""))
        return match[1] if match else None

    @functools.cache
    def line_of(node: str) -> int | None:
        file = field(field(node, "scope") or "", "file")
        if re.search(_named(filename) + '"', metadata.get(file or "", "")):
            return int(field(node, "line") or 0)
        return line_of(caller) if (caller := field(node, "inlinedAt")) else None

    def located(line: str) -> tuple[str, int | None]:
        match = re.search(r",? !dbg (!\d+)", line)
        at = line_of(match[1]) if match and line.startswith(" ") else None
        return line.replace(match[0], "") if match else line, at

    code = (line for line in text.rstrip().splitlines() if not line.startswith("!"))
    return _numbered(map(located, code))


def directives(text: str) -> Iterator[tuple[str, re.Match[str] | None]]:
    """Yield each line of assembly and, if it is a `.loc`, its own position and its caller's."""
    is_inline = False
    for line in text.split("\n"):
        if mark := re.match(r"\s*// (begin|end) inline asm", line):
            is_inline = mark[1] == "begin"
        # Newer Tritons count an inline block's lines as if they were the kernel's next ones.
        yield line, None if is_inline else _DIRECTIVE.match(line)


def _follow_directives(text: str, filename: str) -> Iterator[tuple[str, int | None]]:
    """Yield each line of assembly, with the kernel line that the last `.loc` directive gave.

    For inlined code, older Tritons spell out the callers in its comment, and newer ones name the
    caller's own `.loc`.
    """
    known: dict[str, int | None] = {}
    current = None
    for line, directive in directives(text):
        if directive:
            current = known[directive[1]] = own_line(line, filename) or known.get(directive[2])
        elif "func_end" in line:
            current = None
        yield line, current


def assembly(text: str, filename: str = FILENAME) -> Located:
    """Read PTX or AMDGCN."""
    lines: list[tuple[str, int | None]] = []
    in_debug_section = False
    for line, current in _follow_directives(text, filename):
        word = next(iter(line.split()), "")
        if word in (".section", ".text", ".amdgpu_metadata"):
            in_debug_section = ".debug_" in line
        if not (in_debug_section or re.fullmatch(r"\.file|\.loc|(\$L__|\.L)tmp\d+:", word)):
            is_instruction = line[:1].isspace() and word and word[0] not in "./;-{}"
            lines.append((line, current if is_instruction else None))
    return _numbered(lines)


def sass(text: str, ptx: str, filename: str = FILENAME) -> Located:
    """Read SASS by way of the PTX's lines. Its own table forgets who called inlined code."""
    origins = dict(enumerate((at for _, at in _follow_directives(ptx, filename)), 1))
    current = None
    lines: list[tuple[str, int | None]] = []
    for line in text.strip("\n").splitlines():
        if position := re.match(r'\s*//## File ".*", line (\d+)', line):
            current = origins.get(int(position[1]))
        else:
            computes = re.match(r"\s+/\*\w+\*/\s+(?!NOP|EXIT|BRA)\S", line)
            lines.append((line.removeprefix("        "), current if computes else None))
    return _numbered(lines)


def own_line(text: str, filename: str) -> int | None:
    """Return the first line of that file that a location names."""
    return int(own[1]) if (own := re.search(_named(filename) + r'"?:(\d+)', text)) else None


@functools.lru_cache(maxsize=8)
def _named(filename: str) -> str:
    """Return a pattern for the file. Assembly names it without its folder."""
    return rf"(?<![\w.-]){re.escape(PurePath(filename).name)}"
