"""This module sees a hand-written Triton kernel's launches outside any compiled graph."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def watching(on_launch: Callable[[str, Any, Any], None], runs: bool) -> Iterator[None]:
    """`on_launch` gets each kernel's name and arguments. Without `runs`, no kernel is launched."""
    watched = {threading.get_ident()}

    def wrapped(run: Any) -> Any:
        def launch(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) not in watched:
                return run(kernel, *args, **kwargs)
            given = {
                name: value for name, value in kwargs.items() if name not in ("grid", "warmup")
            }
            if not kwargs.get("warmup"):
                on_launch(getattr(kernel, "base_fn", kernel).__name__, args, given)
            watched.clear()  # an autotuner's trials are no part of the cell
            try:
                return run(kernel, *args, **kwargs) if runs else None
            finally:
                watched.add(thread)

        return launch

    triton = sys.modules.get("triton")
    with contextlib.ExitStack() as stack:
        for kind in (triton.runtime.JITFunction, triton.runtime.Autotuner) if triton else ():
            stack.enter_context(mock.patch.object(kind, "run", wrapped(kind.run)))
        yield
