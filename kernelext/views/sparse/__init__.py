"""These modules show a sparse `Layout` as text, static HTML, a plot and a widget."""

from html import escape
from typing import Any

from kernelext.model.sparse.layout import Layout
from kernelext.views import outputs
from kernelext.views.markup import style
from kernelext.views.sparse.static import layout_html


def layout_widget(layout: Layout, mark: str) -> Any:
    from kernelext.views.sparse.widget import LayoutView

    widget = LayoutView(layout, mark)
    widget.validate()
    return widget


def show(layout: Layout, noun: str) -> None:
    """Send the picture first. Validation and the static view follow while the user looks at it."""
    mark = outputs.mark_of(repr((layout, layout.label, layout._as_read)))
    placeholder = f'{style("static.css")}<div class="kx-static">{escape(repr(layout))}</div>'
    update = outputs.show_updatable(layout, placeholder, mark)
    if outputs.check_built():
        from kernelext.views.sparse.widget import LayoutView

        outputs.show_widget(widget := LayoutView(layout, mark), noun)
        widget.validate()
    update(layout_html(layout))
