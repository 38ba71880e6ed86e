"""This module has the widget of `%op`, which shows an operator's page or the index of pages."""

from collections.abc import Sequence
from typing import Any

import traitlets

from kernelext.model.op import Index, Op
from kernelext.model.op_search import FUNCTIONS
from kernelext.views.messages import Reply
from kernelext.views.op.answers import Pages
from kernelext.views.op.messages import Listed, Opening
from kernelext.views.widget import Answering


class OpView(Answering):
    """An OpView's requests are `"op"`, followed by what `Pages.answer` takes."""

    bundle = "op"

    def __init__(self, result: Op | Index, mark: str = "") -> None:
        self._pages = Pages()
        self._first = "" if isinstance(result, Index) else result.name
        opening: Opening
        if isinstance(result, Index):
            opening = [Listed(*entry, FUNCTIONS.get(entry.name, ())) for entry in result.entries]
        else:
            opening = self._pages.keep(result)
        super().__init__(opening, mark)

    def check(self, selection: dict[str, Any]) -> None:
        if selection.keys() - {"op", "tab"} or {*map(type, selection.values())} != {str}:
            expected = "names for 'op', 'tab' or both"
            raise traitlets.TraitError(f"The selection has {expected}, not {selection!r}.")
        tabs = self._pages.tabs(selection.get("op") or self.selection.get("op", self._first))
        if tabs and selection.get("tab", tabs[0]) not in tabs:
            raise traitlets.TraitError(f"The selection's tab is one of: {', '.join(tabs)}.")

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        return self._pages.answer(want[1:])
