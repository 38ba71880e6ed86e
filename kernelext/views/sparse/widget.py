"""This module has the widget of `%sparse`. It sends a picture, and more of the array on request."""

from collections.abc import Sequence
from html import escape
from typing import Any

import traitlets

from kernelext.model.sparse.layout import Layout
from kernelext.views import outputs
from kernelext.views.markup import style
from kernelext.views.messages import Reply, pack
from kernelext.views.sparse import answers
from kernelext.views.sparse.static import layout_html
from kernelext.views.widget import Answering, check_index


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


def layout_widget(layout: Layout, mark: str) -> LayoutView:
    widget = LayoutView(layout, mark)
    widget.validate()
    return widget


def show(layout: Layout, noun: str) -> None:
    """Send the picture first. Validation and the static view follow while the user looks at it."""
    mark = outputs.mark_of(repr((layout, layout.label, layout._as_read)))
    placeholder = f'{style("static.css")}<div class="kx-static">{escape(repr(layout))}</div>'
    update = outputs.show_updatable(layout, placeholder, mark)
    if outputs.check_built():
        outputs.show_widget(widget := LayoutView(layout, mark), noun)
        widget.validate()
    update(layout_html(layout))
