"""This module shows a box of widgets with their static views, which a saved notebook can show."""

from collections.abc import Iterator
from typing import Any

import ipywidgets

from kernelext.support.errors import UsageError
from kernelext.views import live, outputs
from kernelext.views.markup import style
from kernelext.views.widget import View


def show(widget: Any) -> None:
    views = list(_views(widget)) if isinstance(widget, ipywidgets.Widget) else []
    if not views:
        raise UsageError(
            f"Expected a result's .widget(), or a box that holds one, not {type(widget).__name__}."
        )
    text = f"{type(widget).__name__}({', '.join(type(view).__name__ for view in views)})"
    if live.jupyter_kernel() is None:
        outputs.show(text)
        return
    parts = "".join(view.static() for view in views)
    html = f'{style("static.css")}{parts}<span class="kx-static" hidden></span>'
    # A widget that is shown again keeps its mark, or its first static view would reappear.
    mark = views[0].mark = views[0].mark or outputs.mark_of(html)
    outputs.show(text, outputs.marked(html, mark))
    outputs.publish_widget(widget, "view")


def _views(widget: Any) -> Iterator[View]:
    if isinstance(widget, View):
        yield widget
    for child in getattr(widget, "children", ()):
        yield from _views(child)
