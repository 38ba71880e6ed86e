"""Views of two traces compared."""

from typing import Any

from kernelext.model.diff import Diff
from kernelext.views.diff.static import diff_html, diff_text
from kernelext.views.display import show_twice


def show_diff(diff: Diff) -> None:
    def widget(mark: str) -> Any:
        from kernelext.views.diff.widget import DiffView

        return DiffView(diff, mark=mark)

    show_twice(diff, "comparison", diff_text, diff_html, widget)
