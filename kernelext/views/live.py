"""This module closes old widgets, since each keeps a result in memory and code in the browser."""

from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython

MOST_LIVE = 32  # beyond this the oldest closes, and its static view shows again


class _Shown(NamedTuple):
    widget: Any
    cell: str | None
    execution: str | None
    lasting: bool


_shown: list[_Shown] = []
_early: list[tuple[int, str | None]] = []  # at most one result's id, and the run that showed it


def jupyter_kernel() -> Any:
    """Return the Jupyter kernel that this code runs in, or None in a terminal or a script."""
    return getattr(get_ipython(), "kernel", None)


def keep(widget: Any, lasting: bool = False) -> None:
    """Record a widget of the running cell, and close those of its earlier runs.

    A dashboard is `lasting`. Those are counted apart, so that the results it lists can't close it.
    """
    cell, execution = jupyter_kernel().get_parent().get("metadata", {}).get("cellId"), _execution()
    for old in [s for s in _shown if cell and s.cell == cell and s.execution != execution]:
        _close(old)
    _shown.append(_Shown(widget, cell, execution, lasting))
    for old in [s for s in _shown if s.lasting == lasting][:-MOST_LIVE]:
        _close(old)


def shown_already(result: object) -> None:
    """Note that the running cell has shown its result early, and so needn't at its end."""
    _early[:] = [(id(result), _execution())]


def was_shown_already(result: object) -> bool:
    return bool(_early) and _early.pop() == (id(result), _execution())


def _execution() -> Any:
    return jupyter_kernel().get_parent().get("header", {}).get("msg_id")


def close_all() -> None:
    for shown in list(_shown):
        _close(shown)


def _close(shown: _Shown) -> None:
    _shown.remove(shown)
    shown.widget.close()
