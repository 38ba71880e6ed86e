"""Turns each stage's debug information into kernel lines, and takes it out of the text.

Code that was inlined from Triton's library belongs to the line of the kernel that called it.
"""

import functools
import re
from collections.abc import Iterable

FILENAME = "inductor_kernel.py"

# A stage's text, and for each of its lines the line of the kernel that it came from.
Located = tuple[str, dict[int, int]]

_OWN_LINE = re.compile(rf'{FILENAME}(?:"?:|", line )(\d+)')
_MLIR_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")


def _numbered(lines: Iterable[tuple[str, int | None]]) -> Located:
    kept = list(lines)
    text = "\n".join(line.rstrip().expandtabs() for line, _ in kept)
    return text, {n: at for n, (_, at) in enumerate(kept, 1) if at}


def mlir(text: str) -> Located:
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    @functools.cache
    def line_of(location: str) -> int | None:
        if own := _OWN_LINE.search(location):
            return int(own[1])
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
            current = int(own[1]) if (own := _OWN_LINE.search(line)) else None
        elif not (in_debug_section or word == ".file" or re.fullmatch(r"(\$L__|\.L)tmp\d+:", word)):
            is_instruction = line[:1].isspace() and word and word[0] not in "./;-{}"
            current = None if word.startswith((".Lfunc_end", "$L__func_end")) else current
            lines.append((line, current if is_instruction else None))
    return _numbered(lines)


def sass(text: str) -> Located:
    lines: list[tuple[str, int | None]] = []
    current, fresh = None, True
    for line in text.strip("\n").splitlines():
        if line.lstrip().startswith("//## File"):  # one for each level of inlining, innermost first
            own = _OWN_LINE.search(line)
            if fresh or current is None:
                current = int(own[1]) if own else None
            fresh = False
        else:
            fresh = True
            lines.append(
                (
                    line.removeprefix("        "),
                    current if re.match(r"\s+/\*\w+\*/", line) else None,
                )
            )
    return _numbered(lines)
