"""This module defines the results of `%op`: an operator's page, and the index of all pages."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelext.model import op_search
from kernelext.model.result import Result
from kernelext.model.source import Finding
from kernelext.model.stage import Stages


@dataclass(frozen=True, repr=False)
class Rule:
    """A Rule is what a framework registers for a purpose such as batching. It's false if absent."""

    name: str
    present: bool
    source: str = ""  # each function under a comment that gives its file and line
    note: str = ""

    def __bool__(self) -> bool:
        return self.present

    def __repr__(self) -> str:
        return f"Rule({self.name!r}, {'present' if self.present else 'missing'})"


class Handling(NamedTuple):
    """A Handling says what Inductor does with an operator."""

    kind: str  # "lowered", "decomposed" or "fallback"
    message: str
    source: str = ""


@dataclass(repr=False, eq=False)
class Op(Result):
    """An Op says what a JAX primitive or a PyTorch operator is, and what a call of it becomes."""

    name: str
    framework: str
    version: str
    stages: Stages
    captions: Mapping[str, str]  # a sentence on each stage
    rules: Mapping[str, Rule] = field(default_factory=dict)
    doc: str = ""
    doc_of: str = ""  # the function whose docstring that is
    schema: str = ""
    overloads: Mapping[str, str] = field(default_factory=dict)  # schemas, by name
    tags: tuple[str, ...] = ()
    dispatch: tuple[str, ...] = ()  # the dispatch keys that have a kernel
    findings: tuple[Finding, ...] = ()
    own_call: bool = False  # whether `sample` is the user's
    # If one of these is a function, it asks the helper process for the value on first use.
    _sample: str | Callable[[], str | None] | None = None
    _inductor: Handling | Callable[[], Handling] | None = None
    opens_on: str = "overview"
    as_text: bool = False

    @property
    def sample(self) -> str | None:
        """Return the code of the call that the stages show, or None if no call was found."""
        if callable(self._sample):
            self._sample = self._sample()
        return self._sample

    @property
    def inductor(self) -> Handling | None:
        if callable(self._inductor):
            self._inductor = self._inductor()
        return self._inductor

    @property
    def pending(self) -> tuple[str, ...]:
        """Return which of `sample` and `inductor` have yet to be computed."""
        return tuple(name for name in ("sample", "inductor") if callable(vars(self)[f"_{name}"]))

    def __repr__(self) -> str:
        return f"Op({self.framework} {self.name}; stages: {', '.join(self.stages)})"


class Entry(NamedTuple):
    name: str  # as `%op` takes it
    framework: str
    summary: str = ""


@dataclass(repr=False, eq=False)
class Index(Result):
    """An Index lists every operator that has a page."""

    entries: tuple[Entry, ...]
    findings: tuple[Finding, ...] = ()
    as_text: bool = False

    def search(self, text: str) -> list[str]:
        """Return the names that match `text`, the best first, or else those spelled like it."""
        return op_search.search(self.entries, text)

    def __repr__(self) -> str:
        counts = collections.Counter(entry.framework for entry in self.entries)
        return f"Index({', '.join(f'{n} {framework}' for framework, n in counts.items())})"
