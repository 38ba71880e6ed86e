"""These modules show the `Dashboard` as text, static HTML and a widget."""

from typing import Any

from kernelext.features.dashboard.board import Dashboard
from kernelext.views import outputs
from kernelext.views.dashboard.static import dashboard_html


def dashboard_widget(_board: Dashboard, mark: str) -> Any:
    from kernelext.views.dashboard.widget import DashboardView

    return DashboardView(mark)


def show(board: Dashboard, noun: str) -> None:
    """Send the static view and the widget, and keep the static view current for saving."""
    mark = outputs.mark_of("dashboard")
    widget = dashboard_widget(board, mark) if outputs.check_built() else None
    html = widget.static() if widget else dashboard_html(board)
    update = outputs.show_updatable(board, html, mark)
    if widget:
        widget.on_news = lambda: update(widget.static())
        outputs.show_widget(widget, noun, lasting=True)
