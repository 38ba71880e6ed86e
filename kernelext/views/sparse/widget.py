"""This module has the widget of `%sparse`. It sends a picture, and more of the array on request."""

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
        """Check the array and send the summary. The user already sees the picture meanwhile."""
        self.summary = pack(answers.summary(self._result))

    def check(self, selection: dict[str, Any]) -> None:
        if "slot" in selection or "label" not in selection:  # a pointer, say, has no slot
            check_index(selection, "slot", self._result.stored)

    def compute(self, want: Sequence[Any], reply: Reply) -> object:
        return answers.answer(self._result, want)
