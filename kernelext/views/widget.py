"""What every view has as an ipywidget: a selection, and an equal share of a box's width."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

STATIC = Path(__file__).parent / "static"
# Of a row only: in a column, a view is as tall as its content.
_SHARE = {"flex": "1 1 0%", "min_width": "0"}
_SHARE |= {"min_height": "max-content", "max_height": "max-content"}


class View(anywidget.AnyWidget):
    """`mark` is the mark of the static output that it hides, and `static` makes such an output."""

    bundle: str  # the name of its JavaScript and CSS files, which widgets/build.js writes
    mark = traitlets.Unicode().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    static: Callable[[], str] | None = None

    def __init_subclass__(cls) -> None:
        # Given a path, anywidget has each instance listen for edits, which keeps it for ever.
        if "bundle" in vars(cls):
            cls._esm = (STATIC / f"{cls.bundle}.js").read_text("utf-8")
            cls._css = (STATIC / f"{cls.bundle}.css").read_text("utf-8")
        super().__init_subclass__()

    def __init__(self, **traits: Any) -> None:
        super().__init__(layout={**_SHARE, "margin": "0 2px"}, **traits)

    def check(self, selection: dict[str, Any]) -> None:
        """Raises a TraitError for what can't be selected."""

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
    """Views that close together, in a row or a column. Its selection is the first one's."""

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
