"""This module has the widget of a `Diff`. It sends the differences, and other rows on request."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import traitlets

from kernelext.analysis.diff.operands import result_text
from kernelext.analysis.diff.text import compare_text, edited_words
from kernelext.model import Kernel, Node
from kernelext.model.diff import Diff, Difference, KernelPair, LinePair, OperationPair
from kernelext.support.wording import clip, count, duration
from kernelext.views.diff import folds, words
from kernelext.views.diff.messages import CodeLine, CodePair, Comparison, Item, Pair, Row, Tab
from kernelext.views.highlight import Highlighter, language_of
from kernelext.views.messages import Reply
from kernelext.views.widget import Answering, check_index

MOST_ROWS = 200  # in one answer
_FEW, _FEW_KERNELS = 24, 8  # a list this short fits the view, so it isn't folded
_MOST_COLUMNS = 400

Rows = tuple[Sequence[Any], Callable[[int, Any], Row]]


class DiffView(Answering):
    bundle = "diff"

    def __init__(self, diff: Diff, mark: str = "") -> None:
        self._diff, self._highlighter = diff, Highlighter()
        self._list = functools.lru_cache(8)(self._named)
        super().__init__(self._opening(), mark)

    def check(self, selection: dict[str, Any]) -> None:
        pairs = {"operation": self._diff.operations, "kernel": self._diff.kernels or ()}
        if selection.get("kind") not in [*pairs]:
            raise traitlets.TraitError(
                f"The selection's 'kind' is 'operation' or 'kernel', not {selection.get('kind')!r}."
            )
        check_index(selection, "index", len(pairs[selection["kind"]]))

    def compute(self, want: Sequence[Any], reply: Reply) -> list[Row]:
        """Answer `[name]` with a list's first rows, and `[name, start, stop]` with a fold's."""
        name, *span = want
        return self._rows(name, range(*span) if span else None)

    def _opening(self) -> Comparison:
        diff = self._diff
        lists = [("operation", "Operations")] * bool(diff.stages)
        lists += [("kernel", "Kernels")] * (diff.kernels is not None)
        lists += [("stage", diff.text.after.name)] if diff.text else []
        tabs = [
            Tab(name, title, words.counts(self._list(name)[0]), self._rows(name, None))
            for name, title in lists
        ]
        sides = [(side.label, words.target(side)) for side in (diff.before, diff.after)]
        figures = words.figures(diff), words.kernel_times(diff)
        return Comparison(sides, diff.stages, *figures, words.findings(diff), tabs)

    def _rows(self, name: str | int, span: range | None) -> list[Row]:
        pairs, row = self._list(name)
        everything = range(len(pairs))
        if len(pairs) <= (_FEW_KERNELS if name == "kernel" else _FEW):
            chosen: Iterable[int | folds.Fold] = everything
        elif span is None and not isinstance(name, int):
            chosen = folds.folded(pairs, everything, MOST_ROWS)
        else:
            chosen = folds.opened(pairs, span or everything, MOST_ROWS)
        return [at if isinstance(at, folds.Fold) else row(at, pairs[at]) for at in chosen]

    def _named(self, name: str | int) -> Rows:
        """Return the pairs of the list with this `ListName`, and what makes a row of one."""
        diff = self._diff
        if name == "operation":
            return diff.operations, functools.partial(self._pair, self._operation)
        if name == "kernel":
            return diff.kernels or (), functools.partial(self._pair, self._kernel)
        if isinstance(name, int):
            pair = (diff.kernels or ())[name]
            return compare_text(pair.before, pair.after), _code(pair.before, pair.after)
        assert diff.text
        return diff.text.lines, _code(diff.text.before, diff.text.after)

    def _pair(self, describe: Callable[[Any, Any, int], Item], index: int, pair: Any) -> Pair:
        sides = [
            each and describe(pair, each, at) for at, each in enumerate((pair.before, pair.after))
        ]
        clipped = [Difference(*(clip(part, _MOST_COLUMNS) for part in d)) for d in pair.differences]
        return Pair(index, pair.status, sides, clipped, pair.lines)

    def _operation(self, pair: OperationPair, node: Node, side: int) -> Item:
        note = clip(result_text(node.outputs), _MOST_COLUMNS)
        where, line = words.source_line((self._diff.before, self._diff.after)[side], node)
        line = clip(line, _MOST_COLUMNS)
        [spans] = self._highlighter.spans("python", [line])
        tags = [count(len(pair.inside) + 1, "operation")] * bool(pair.inside)
        return Item(pair.op, note, tags, (where, line, spans), words.path(node))

    def _kernel(self, pair: KernelPair, kernel: Kernel, side: int) -> Item:
        tags = [kernel.language, *["backward"] * kernel.backward]
        tags += [f"×{kernel.calls}"] * (kernel.calls > 1)  # noqa: RUF001
        tags += [duration(seconds)] if (seconds := pair.seconds[side]) else []
        note = " · ".join(filter(None, [words.kernel_place(kernel), ", ".join(kernel.ops)]))
        return Item(kernel.name, clip(note, _MOST_COLUMNS), tags)


def _code(*listings: Any) -> Callable[[int, LinePair], CodePair]:
    """Return a function that makes a row from a pair of lines of these two listings."""
    highlighter = Highlighter()
    language = next(each.language for each in listings if each)

    def row(index: int, pair: LinePair) -> CodePair:
        lines = pair.before, pair.after
        texts = [clip(each.text, _MOST_COLUMNS) if each else "" for each in lines]
        edits = edited_words(texts[0], texts[1], language) if pair.status == "changed" else ([], [])
        code: list[CodeLine | None] = [None, None]
        for side, line in enumerate(lines):
            if line:
                [spans] = highlighter.spans(language_of(listings[side]), [texts[side]])
                code[side] = line.number, texts[side], spans, edits[side]
        return CodePair(index, pair.status, code)

    return row
