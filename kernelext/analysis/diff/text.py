"""This module compares generated code, ignoring the names and numbers that a compiler made up."""

import difflib
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest

from kernelext.analysis.diff import written
from kernelext.model.diff import Line, LinePair, Status
from kernelext.model.stage import Listing
from kernelext.support.errors import Unavailable

Span = tuple[int, int]

MOST_LINES = 20_000  # between the first difference and the last: difflib is quadratic at worst

_MADE_UP = re.compile(
    r"%[\w.\-$#]+|@[A-Za-z_][\w.\-$]*(?=\()"  # HLO, MLIR, LLVM, PTX and assembly
    r"|(?<=[( ])[\w.\-]+(?=: \(*[a-z]+\d*\[)|(?<=parameter\()\d+|(?<=/\*index=)\d+"  # HLO
    r"|\b(?:triton|cpp|mps|generated)_(?:\w+_)?(?:fused|lib|kernel)\w*"
    r"|\b_?(?:tmp|tmp_acc_?|(?:in_|out_)+ptr|buf|op|primals_|tangents_|arg|ks|[sux]|r\d_)\d\w*"
    r"|\.L\w+|\$L__\w+|[!#]\d+"
)
# One more instruction makes the assembler choose other registers for many that follow.
_REGISTERS = {
    "sass": re.compile(rf"\bU?[RPB]\d+\b(?:\.reuse)?|{_MADE_UP.pattern}"),
    "amdgcn": re.compile(rf"\b[vsa](?:\d+\b|\[\d+:\d+\])|{_MADE_UP.pattern}"),
}
_ADDRESS = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+")  # of a SASS instruction
_WORD = r"|\d[\d.]*[eE][+-]?\d+|\w+|\S"
_OPERAND = re.compile(r"(?<![\w.'])(?!None|True|False)[A-Za-z_]\w*\b(?![.(='])")
_NOISE = re.compile(
    r"\s*($|# |#$|//|; |\.loc\b|\.file\b|HloModule|module @|(inductor|triton)_meta=)"
)
_LABELS = re.compile(r' ?\{jax\.result_info = "[^"]*"\}| loc\(.*\)$|  # .*$|^ROOT ')


def _made_up(language: str) -> re.Pattern[str]:
    return _REGISTERS.get(language, _MADE_UP)


class Code:
    """A Code is a listing without its comments and metadata."""

    def __init__(self, listing: Listing) -> None:
        numbered = enumerate(listing.text.split("\n"), 1)
        self.lines = [Line(n, text) for n, text in numbered if not _NOISE.match(text)]
        if listing.language == "sass":
            self.lines = [Line(n, _ADDRESS.sub("    ", text)) for n, text in self.lines]
        is_python_call = listing.language == "library" and "%" not in listing.text
        self._names = _OPERAND if is_python_call else _made_up(listing.language)

    @cached_property
    def blanked(self) -> list[str]:
        """Return the lines without names, since one more temporary renumbers all that follow."""
        return [self._names.sub("_", _LABELS.sub("", text)) for _, text in self.lines]

    @cached_property
    def renamed(self) -> tuple[str, ...]:
        """Return the lines with names numbered in order of appearance, which keeps the dataflow."""
        numbers: dict[str, int] = {}

        def number(name: re.Match[str]) -> str:
            return f"_{numbers.setdefault(name[0].lstrip('%'), len(numbers))}"

        return tuple(self._names.sub(number, _LABELS.sub("", text)) for _, text in self.lines)


class _Written(Code):
    def __init__(self, listing: Listing, with_settings: bool) -> None:
        self.lines, self._name = written.lines(listing, with_settings), listing.name

    @cached_property
    def blanked(self) -> list[str]:
        return [written.bare(text, self._name) for _, text in self.lines]

    @cached_property
    def renamed(self) -> tuple[str, ...]:
        return tuple(self.blanked)


def codes(before: Listing, after: Listing) -> tuple[Code, Code]:
    """Return both listings as they are compared. In a person's code, every name counts."""
    if not (written.is_written(before) or written.is_written(after)):
        return Code(before), Code(after)
    with_settings = written.is_written(before) and written.is_written(after)
    return _Written(before, with_settings), _Written(after, with_settings)


def compare_text(before: Listing | None, after: Listing | None) -> list[LinePair]:
    if before is None or after is None:
        removed = [LinePair(line, None, "removed") for line in Code(before).lines] if before else []
        return [LinePair(None, line, "added") for line in Code(after).lines] if after else removed
    old, new = codes(before, after)
    if before.language != after.language:  # side by side, since every line would differ
        return [LinePair(a, b, "same") for a, b in zip_longest(old.lines, new.lines)]
    only_names = old.blanked == new.blanked
    keys = (list(old.renamed), list(new.renamed)) if only_names else (old.blanked, new.blanked)
    pairs = []
    for same, ours, theirs in stretches(*keys):
        for a, b in zip_longest(old.lines[ours], new.lines[theirs]):
            edit: Status = "changed" if a and b else "removed" if a else "added"
            pairs.append(LinePair(a, b, "same" if same else edit))
    return pairs


def edited_words(before: str, after: str, language: str = "") -> tuple[list[Span], list[Span]]:
    """Return the spans in which each of two lines differs, ignoring made-up names."""
    pattern = f"(?P<name>{_made_up(language).pattern}){_WORD}"
    old, new = (list(re.finditer(pattern, line)) for line in (before, after))
    keys = (["_" if word["name"] else word[0] for word in words] for words in (old, new))
    spans: tuple[list[Span], list[Span]] = ([], [])
    for same, *parts in stretches(*keys):
        for found, words, stretch in zip(spans, (old, new), parts, strict=True):
            if not same and (edited := words[stretch]):
                found.append((edited[0].start(), edited[-1].end()))
    return spans


def stretches(old: list[str], new: list[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Yield whether each stretch is the same in both lists, and where it is in each."""
    head = _common(old, new)
    tail = _common(old[head:][::-1], new[head:][::-1])
    ours, theirs = old[head : len(old) - tail], new[head : len(new) - tail]
    if (longest := max(len(ours), len(theirs))) > MOST_LINES:
        raise Unavailable(
            f"These texts differ over {longest:,} lines; at most {MOST_LINES:,} are compared."
        )
    yield True, slice(head), slice(head)
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=longest > 1000)
    for tag, a, a_end, b, b_end in matcher.get_opcodes():
        yield tag == "equal", slice(head + a, head + a_end), slice(head + b, head + b_end)
    yield True, slice(len(old) - tail, None), slice(len(new) - tail, None)


def _common(old: list[str], new: list[str]) -> int:
    unlike = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unlike, min(len(old), len(new)))
