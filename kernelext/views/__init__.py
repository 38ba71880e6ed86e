"""Results as widgets, static HTML and text. Nothing here imports a framework."""

from kernelext.views.display import (
    card_widget,
    show_check,
    show_devices,
    show_layout,
    show_run,
    show_trace,
    trace_widget,
)
from kernelext.views.live import close_all
from kernelext.views.ticker import progress_line

__all__ = [
    "card_widget",
    "close_all",
    "progress_line",
    "show_check",
    "show_devices",
    "show_layout",
    "show_run",
    "show_trace",
    "trace_widget",
]
