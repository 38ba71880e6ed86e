"""This module finds the lines of generated code to fold: those that no source line caused."""

import re
from collections.abc import Iterator
from itertools import groupby

from kernelext.model.stage import Listing

Fold = tuple[int, int]  # the first and last line, counting from 1

SHORT = 2  # this many lines of real code are quicker to read than a fold's marker
_NOISE = re.compile(r"\W*$|\s*(#|//)")
_COMMENT_OR_BLANK = re.compile(r"\s*(#|//|;|$)")
_NEVER_FOLDED = {"table", "lazy"}  # their unlinked lines hold totals, hashes and inputs
_FLAT = {"ptx", "sass", "amdgcn", "asm", "llvm"}  # their indentation shows no structure
_ENTRY_OR_LABEL = re.compile(
    r"(\.\w+ )?\.entry |define |(\$L__BB|\.LBB|\.L_x_)\w+:|[a-zA-Z][\w.]*:"
)
_DIRECTIVE = re.compile(r"\s*([.#;!{}]|//|\$L__|$)")


def folds(listing: Listing) -> list[Fold]:
    """Return the runs of unlinked lines. Signatures and loop headers around linked ones stay."""
    if not listing.links or listing.language in _NEVER_FOLDED:
        return []
    lines = listing.text.rstrip().split("\n")
    kept = {number - 1 for number in listing.links}
    if listing.language in _FLAT:
        # An instruction among linked ones is real work, even if its compiler lost its position.
        body = range(min(kept), min(max(kept), len(lines)))
        kept |= {at for at in body if not _DIRECTIVE.match(lines[at])}
        kept |= {at for at in range(body.stop) if _ENTRY_OR_LABEL.match(lines[at])}
    else:
        kept |= set(_headers(lines, kept))
    runs = [list(run) for keep, run in groupby(range(len(lines)), kept.__contains__) if not keep]
    return [
        (run[0] + 1, run[-1] + 1)
        for run in runs
        if len(run) > SHORT or (len(run) > 1 and all(_NOISE.match(lines[at]) for at in run))
    ]


def _headers(lines: list[str], linked: set[int]) -> Iterator[int]:
    """Yield the lines that open the blocks around linked lines, found by their indentation."""
    depth = 0
    for at in reversed(range(len(lines))):
        line = lines[at]
        indent = len(line) - len(line.lstrip())
        if indent < depth and not _COMMENT_OR_BLANK.match(line):
            depth = indent
            if line.strip() != "{":
                yield from _statement(lines, at)
            elif at and lines[at - 1].rstrip().endswith((")", "else")):
                yield from _statement(lines, at - 1)
        if at in linked:
            depth = max(depth, indent)


def _statement(lines: list[str], last: int) -> range:
    """Return the lines of the statement that ends at `last`, such as a long signature."""
    unopened = 0
    for first in range(last, max(-1, last - 64), -1):
        unopened += lines[first].count(")") - lines[first].count("(")
        if unopened <= 0:
            return range(first, last + 1)
    return range(last, last + 1)
