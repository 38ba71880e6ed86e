"""This module has the base class of kernelext's widgets, and a box that holds several."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

STATIC = Path(__file__).parent / "static"
# Views share a row's width equally. In a column, each is as tall as its content.
_SHARE = {"flex": "1 1 0%", "min_width": "0"}
_SHARE |= {"min_height": "max-content", "max_height": "max-content"}


class View(anywidget.AnyWidget):
    """A View is a widget with a `selection`, which both the browser and Python can set.

    `static` returns HTML to show when the widget can't. The widget hides the one with its `mark`.
    """

    bundle: str  # the name of its JavaScript and CSS files, which widgets/build.js writes
    mark = traitlets.Unicode().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    static: Callable[[], str] | None = None

    def __init_subclass__(cls) -> None:
        # Given a path, anywidget has each instance watch the file, and then never frees it.
        if "bundle" in vars(cls):
            cls._esm = (STATIC / f"{cls.bundle}.js").read_text("utf-8")
            cls._css = (STATIC / f"{cls.bundle}.css").read_text("utf-8")
        super().__init_subclass__()

    def __init__(self, **traits: Any) -> None:
        super().__init__(layout={**_SHARE, "margin": "0 2px"}, **traits)

    def check(self, selection: dict[str, Any]) -> None:
        """Raise a TraitError if this view has no such thing to select."""

    def close(self) -> None:
        if self.comm is not None:
            self.layout.close()  # a widget of its own, which ipywidgets would keep for ever
        super().close()

    @traitlets.validate("selection")
    def _checked(self, proposal: Any) -> Any:
        if proposal.value:
            self.check(proposal.value)
        return proposal.value


class Group(ipywidgets.Box):
    """A Group is a row or a column of views that close together. It has the first's selection."""

    selection = traitlets.Dict()

    def __init__(self, *views: Any, flow: str = "column") -> None:
        # A box that scrolls, as it would by default, may shrink to no height inside another.
        layout = {**_SHARE, "flex_flow": flow, "grid_gap": "2px", "overflow": "visible"}
        super().__init__(views, layout=layout)
        traitlets.link((views[0], "selection"), (self, "selection"))

    def close(self) -> None:
        if self.comm is not None:
            for part in (*self.children, self.layout):
                part.close()
        super().close()

    @traitlets.validate("selection")
    def _checked(self, proposal: Any) -> Any:
        self.children[0].selection = proposal.value  # which may refuse it
        return proposal.value


def check_index(selection: dict[str, Any], key: str, length: int) -> None:
    at = selection.get(key)
    if type(at) is not int or not 0 <= at < length:
        expected = f"{{{key!r}: n}} with n from 0 to {length - 1}, or {{}}" if length else "{}"
        raise traitlets.TraitError(f"The selection is {expected}, not {selection!r}.")
