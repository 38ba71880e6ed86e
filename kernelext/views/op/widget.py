"""The operator widget: sends a page or the index, and then whatever the browser asks for."""

from collections.abc import Sequence
from typing import Any

import traitlets

from kernelext.model.op import Index, Op
from kernelext.views.answering import STATIC, Answering
from kernelext.views.messages import Reply
from kernelext.views.op import static
from kernelext.views.op.answers import Pages


class OpView(Answering):
    """A request is `"op"`, followed by what `Pages.answer` takes."""

    _esm = STATIC / "op.js"
    _css = STATIC / "op.css"

    def __init__(self, result: Op | Index, mark: str = "") -> None:
        self._pages = Pages()
        self._first = "" if isinstance(result, Index) else result.name
        if isinstance(result, Index):
            self.static = lambda: static.index_html(result)
            super().__init__(result.entries, mark)
        else:
            self.static = lambda: static.op_html(result)
            super().__init__(self._pages.keep(result), mark)

    def check(self, selection: dict[str, Any]) -> None:
        if selection.keys() - {"op", "tab"} or {*map(type, selection.values())} != {str}:
            expected = "names for 'op', 'tab' or both"
            raise traitlets.TraitError(f"The selection has {expected}, not {selection!r}.")
        tabs = self._pages.tabs(selection.get("op") or self.selection.get("op", self._first))
        if tabs and selection.get("tab", tabs[0]) not in tabs:
            raise traitlets.TraitError(f"The selection's tab is one of: {', '.join(tabs)}.")

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        return self._pages.answer(want[1:])
