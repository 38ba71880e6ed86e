"""This module makes Inductor's C++ kernels appear by name in `torch.profiler`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from kernelext.backends.torch import hooks


@contextlib.contextmanager
def naming_kernels() -> Iterator[None]:
    """Name each kernel. Inductor's own option does nothing on macOS, and changes the code."""

    def announced(name: str, kernel: Any, *arguments: Any) -> Any:
        with hooks._RecordFunctionFast(name):
            return kernel(*arguments)

    with contextlib.ExitStack() as stack:
        for wrapper in set(hooks.PyCodeCache.modules):
            for name, kernel in list(vars(wrapper).items()):
                if name.startswith("cpp_") and callable(kernel):
                    named = functools.partial(announced, name, kernel)
                    stack.enter_context(mock.patch.object(wrapper, name, named))
        yield
