"""This module defines the result of `%dashboard`."""

from dataclasses import dataclass

from kernelext.features.dashboard import memory
from kernelext.features.dashboard.history import Entry, history
from kernelext.model import Finding
from kernelext.model.result import Result
from kernelext.model.run import Memory


@dataclass(frozen=True, repr=False)
class Dashboard(Result):
    """A Dashboard reads the notebook's results and the devices' memory anew at each use."""

    as_text: bool = False
    findings: tuple[Finding, ...] = ()

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Return the results, oldest first. Each has a `number`, `magic`, `cell` and `result`."""
        return history.entries

    @property
    def devices(self) -> tuple[Memory, ...]:
        return memory.survey()

    def __repr__(self) -> str:
        return f"Dashboard({history.tally()})"
