"""This module defines the base class of everything that a magic returns."""

from typing import Any

from kernelext.support import slots


class Result:
    """A Result is data that a notebook can display. `views/registry.py` lists the views."""

    def widget(self) -> Any:
        """Return a new ipywidget, whose `selection` trait describes what is selected in it."""
        return slots.views().widget(self)

    def _ipython_display_(self) -> None:
        slots.views().display(self)
