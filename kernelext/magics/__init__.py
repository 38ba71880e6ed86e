"""These modules define the magics. Each reads its flags, calls a feature and returns a result."""

from typing import Any

from kernelext.magics.dashboard import DashboardMagics
from kernelext.magics.irdiff import DiffMagics
from kernelext.magics.operators import OperatorMagics, complete_operator
from kernelext.magics.running import RunningMagics
from kernelext.magics.sparse import SparseMagics
from kernelext.magics.tracing import TracingMagics

_CLASSES = (TracingMagics, RunningMagics, SparseMagics, OperatorMagics, DiffMagics, DashboardMagics)


def register(shell: Any) -> None:
    unregister(shell)
    for kind in _CLASSES:
        magics = kind(shell)
        shell.register_magics(magics)
        shell.events.register("pre_run_cell", magics.remember)
    shell.Completer.custom_matchers.append(complete_operator)


def unregister(shell: Any) -> None:
    if complete_operator in shell.Completer.custom_matchers:
        shell.Completer.custom_matchers.remove(complete_operator)
    manager = shell.magics_manager
    for magics in filter(None, (manager.registry.pop(kind.__name__, None) for kind in _CLASSES)):
        shell.events.unregister("pre_run_cell", magics.remember)
        shell.configurables.remove(magics)
        for kind, table in magics.magics.items():
            for name, function in table.items():
                if manager.magics[kind].get(name) == function:  # another extension may own it
                    del manager.magics[kind][name]
