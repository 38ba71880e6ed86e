"""The operator widget: sends a page or the index, and then whatever the browser asks for."""

from collections.abc import Sequence
from typing import Any

from kernelext.model.op import Index, Op
from kernelext.model.wire import Json
from kernelext.views.answering import STATIC, Answering
from kernelext.views.op.answers import Pages


class OpView(Answering):
    """A request is `"op"`, followed by what `Pages.answer` takes."""

    _esm = STATIC / "op.js"
    _css = STATIC / "op.css"

    def __init__(self, result: Op | Index, twin: str = "") -> None:
        self._pages = Pages()
        if isinstance(result, Index):
            super().__init__({"entries": result.entries}, twin)
        else:
            super().__init__({"page": self._pages.keep(result)}, twin)

    def compute(self, want: Sequence[Any], extras: Json) -> Any:
        return self._pages.answer(want[1:])
