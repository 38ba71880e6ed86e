"""This module turns a static view into a widget, in which a row can be selected."""

from typing import Any

import traitlets

from kernelext.views.widget import View, check_index


class Card(View):
    """A Card shows `html`. A click on an element selects the JSON in its `data-select`."""

    bundle = "card"

    html = traitlets.Unicode().tag(sync=True)

    def __init__(self, html: str, rows: int = 0, mark: str = "") -> None:
        self._rows = rows
        self.static = lambda: self.html
        super().__init__(html=html, mark=mark)

    def check(self, selection: dict[str, Any]) -> None:
        check_index(selection, "row", self._rows)
