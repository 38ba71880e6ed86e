"""A hook is a private name of a framework that kernelext reads or patches.

Each back end's hooks.py declares its hooks in groups, by what is lost without them. Other modules
reach a private name only through that file, as in `hooks.FakeTensorMode`. A hook is looked up each
time that it is used, so one that a new release has removed affects only the code that needs it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from kernelext.cell import framework
from kernelext.model import Finding
from kernelext.support.errors import Unavailable


class MissingHook(Unavailable):
    """The installed release of a framework lacks a private name that this work needs."""


@dataclass(frozen=True)
class Hook:
    module: str
    path: tuple[str, ...]  # the attributes that lead from the module to the value
    group: "Group"

    def locate(self) -> tuple[Any, str]:
        """Return the object that holds the value, and the name of its attribute."""
        owner = sys.modules.get(self.module)
        is_loaded = hasattr(owner, self.path[0])
        if is_loaded and len(self.path) == 1:  # the usual case, met several times an operation
            return owner, self.path[0]
        try:
            if not is_loaded:
                owner = __import__(self.module, fromlist=self.path[:1])
            owner = functools.reduce(getattr, self.path[:-1], owner)
            getattr(owner, self.path[-1])
        except (ImportError, AttributeError) as error:
            package, name = self.group.package, ".".join((self.module, *self.path))
            raise MissingHook(
                f"{self.group.loss}, because {framework.installed_release(package)} has no "
                f"`{name}`. {framework.tested_releases(package)}"
            ) from error
        return owner, self.path[-1]


class Group:
    """The hooks of a group serve one purpose. The group is true if all of them are present."""

    def __init__(self, package: str, loss: str, required: bool, since: str, until: str) -> None:
        self.package, self.loss, self.required = package, loss, required
        self._releases = since, until
        self.hooks: dict[str, Hook] = {}

    @property
    def applies(self) -> bool:
        """Whether the installed release is one that needs these hooks."""
        return framework.is_between(self.package, *self._releases)

    def require(self) -> None:
        for hook in self.hooks.values() if self.applies else ():
            hook.locate()

    def findings(self) -> list[Finding]:
        """Return one finding that says what is lost if a hook is missing, and otherwise none."""
        try:
            self.require()
        except MissingHook as error:
            return [Finding("missing_hook", None, str(error))]
        return []

    def __bool__(self) -> bool:
        return self.applies and not self.findings()

    @contextlib.contextmanager
    def replacing(self, values: dict[str, Any]) -> Iterator[None]:
        """Give these hooks other values for the length of a `with` block.

        If any hook of the group is missing, a required group raises and an optional one patches
        nothing. Whoever makes the result then adds the group's `findings` to it.
        """
        if self.required:
            self.require()
        with contextlib.ExitStack() as stack:
            for name, value in values.items() if self else ():
                stack.enter_context(mock.patch.object(*self.hooks[name].locate(), value))
            yield

    def wrapping(self, wrappers: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Like `replacing`, but a call of each function becomes `wrapper(original, *arguments)`."""

        def wrapped(name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
            original = getattr(*self.hooks[name].locate())
            return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

        return self.replacing({n: wrapped(n, w) for n, w in wrappers.items()} if self else {})

    def adding(
        self, name: str, attribute: str, value: Any
    ) -> contextlib.AbstractContextManager[Any]:
        """Give a hook's value, such as a class, one more attribute during a `with` block."""
        owner = getattr(*self.hooks[name].locate())
        return mock.patch.object(owner, attribute, value, create=True)


class Hooks:
    """All the hooks of one framework."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.groups: list[Group] = []
        self._by_name: dict[str, Hook] = {}

    def declare(
        self, loss: str, *lines: str, required: bool = True, since: str = "0", until: str = "999"
    ) -> Group:
        """Declare a group. `loss` says what a user loses without it, in a sentence with no period.

        A line is `"module: name Class.method alias=name"`. The hooks were tested on the releases in
        `framework.TESTED`. If only some of those have them, `since` and `until` say which.
        """
        group = Group(self.package, loss, required, since, until)
        for module, _, entries in (line.partition(":") for line in lines):
            for alias, _, path in (entry.rpartition("=") for entry in entries.split()):
                hook = group.hooks[alias or path] = Hook(module, tuple(path.split(".")), group)
                first = self._by_name.setdefault(alias or path, hook)
                assert (first.module, first.path) == (module, hook.path), f"{path} needs an alias"
        self.groups.append(group)
        return group

    def get(self, name: str) -> Any:
        """Return a hook's present value. A back end's hooks.py makes this its `__getattr__`."""
        if name not in self._by_name:
            raise AttributeError(f"No hook named {name!r} is declared for {self.package}.")
        return getattr(*self._by_name[name].locate())
