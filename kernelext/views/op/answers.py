"""This module builds the messages for an operator's page, in `%op`'s widget or the explorer."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

from kernelext.features.op import names, nodes, notebook
from kernelext.model import Stage, Trace
from kernelext.model.op import Op
from kernelext.views.boilerplate import folds
from kernelext.views.highlight import Highlighter, source_spans
from kernelext.views.messages import Listing
from kernelext.views.op.messages import Handling, Page, Rule, Sample, Shown
from kernelext.views.op.prose import blocks
from kernelext.views.op.text import kind_of


class Pages:
    """Pages holds what one widget has opened. Opening a page runs none of the user's code."""

    def __init__(self) -> None:
        self._opened: dict[str, Op] = {}

    def keep(self, op: Op) -> Page:
        self._opened[op.name] = op
        return _page(op)

    def tabs(self, name: str) -> list[str] | None:
        """Return the names of a page's tabs, or None if the page hasn't been opened."""
        if (op := self._opened.get(name)) is None:
            return None
        inductor = ["Inductor"] * bool("inductor" in op.pending or op.inductor)
        return ["overview"] * bool(op.rules) + [*op.rules, *inductor, *op.stages]

    def of_node(self, trace: Trace, op: str, stage: str, origins: Sequence[int]) -> Page:
        return self.keep(nodes.page(trace, op, stage, origins, notebook()))

    def answer(self, want: Sequence[Any]) -> object:
        """Answer `[name]` with an operator's page, or `[name, *path]` with a part of it."""
        name, *path = want
        if name not in self._opened:
            return self.keep(names.page(name, notebook(), run_users_code=False))
        op = self._opened[name]
        match path:
            case []:
                return _page(op)
            case ["sample"]:
                return Sample(_python(op.sample))
            case ["inductor"]:
                return _inductor(op)
            case ["stages", stage]:
                return _stage(op, op.stages[stage])
        raise ValueError(f"expected the path of a part of a page, got {path!r}")


def _page(op: Op) -> Page:
    computed = op.stages.computed
    return Page(
        name=op.name,
        kind=kind_of(op),
        schema=op.schema,
        overloads=list(op.overloads.items()),
        facts=[(k, v) for k, v in (("Tags", op.tags), ("Dispatch keys", op.dispatch)) if v],
        doc=blocks(op.doc),
        doc_of=op.doc_of,
        findings=op.findings,
        opens_on=op.opens_on,
        own_call=op.own_call,
        sample=None if "sample" in op.pending else Sample(_python(op.sample)),
        inductor=None if "inductor" in op.pending else _inductor(op),
        rules=[Rule(r.name, r.present, r.note, _python(r.source)) for r in op.rules.values()],
        stages=[
            (name, op.captions[name], _stage(op, computed[name]) if name in computed else None)
            for name in op.stages
        ],
    )


def _inductor(op: Op) -> Handling | Literal[False]:
    if not (handling := op.inductor):
        return False
    return Handling(handling.kind, handling.message, _python(handling.source))


def _stage(op: Op, stage: Stage) -> Shown:
    spans = Highlighter().spans(stage.language, stage.text.split("\n"))
    # This stage comes from no call. With no language, the browser doesn't halve its indentation.
    if stage.name == "lazy_ir":
        return Shown(Listing("", "", stage.text, {}, spans, []), None)
    listing = Listing("", stage.language, stage.text, {}, spans, folds(stage))
    return Shown(listing, _python(op.sample))


@functools.lru_cache(maxsize=32)  # platforms often share one lowering rule
def _python(text: str | None) -> Listing | None:
    return Listing("", "python", text, {}, source_spans(text.split("\n")), []) if text else None
