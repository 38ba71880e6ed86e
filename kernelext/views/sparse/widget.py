"""The layout widget: sends a layout to the browser, and the pieces that it asks for."""

from collections.abc import Sequence
from typing import Any

import traitlets

from kernelext.model.sparse.layout import Layout
from kernelext.views.answering import Answering
from kernelext.views.messages import Reply, pack
from kernelext.views.sparse import answers
from kernelext.views.widget import check_index


class LayoutView(Answering):
    bundle = "sparse"

    summary = traitlets.Bytes().tag(sync=True)

    def __init__(self, layout: Layout, mark: str = "") -> None:
        self._result = layout
        super().__init__(answers.opening(layout), mark)

    def validate(self) -> None:
        """The picture is on the page while this runs."""
        self.summary = pack(answers.summary(self._result))

    def check(self, selection: dict[str, Any]) -> None:
        if "slot" in selection or "label" not in selection:  # a pointer, say, has no slot
            check_index(selection, "slot", self._result.stored)

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        return answers.answer(self._result, want)
