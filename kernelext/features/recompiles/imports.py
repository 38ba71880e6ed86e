"""This module waits for a cell to import a framework, so that kernelext needn't import one."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def once_imported(names: Iterable[str], then: Callable[[str], None]) -> Iterator[None]:
    """Call `then` with each module's name: at once if it is loaded, or else as soon as it is."""
    awaited = {name for name in names if sys.modules.get(name) is None}

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
            if name not in awaited:
                return None
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
            if spec and spec.loader:
                spec.loader = Loader(spec.loader)  # type: ignore[assignment]
            return spec

    class Loader:
        def __init__(self, real: Any) -> None:
            self.real = real

        def __getattr__(self, name: str) -> Any:
            return getattr(self.real, name)

        def exec_module(self, module: Any) -> None:
            module.__loader__ = module.__spec__.loader = self.real
            self.real.exec_module(module)
            if module.__name__ in awaited:
                awaited.remove(module.__name__)
                then(module.__name__)

    for name in names:
        if name not in awaited:
            then(name)
    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        awaited.clear()
        sys.meta_path.remove(finder)
