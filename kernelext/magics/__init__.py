"""The magics: flags in, result out."""

from typing import Any

from kernelext.magics.magics import KernelextMagics


def register(shell: Any) -> None:
    unregister(shell)
    magics = KernelextMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.remember)


def unregister(shell: Any) -> None:
    manager = shell.magics_manager
    magics = manager.registry.pop(KernelextMagics.__name__, None)
    if magics is None:
        return
    shell.events.unregister("pre_run_cell", magics.remember)
    shell.configurables.remove(magics)
    for kind, table in magics.magics.items():
        for name, function in table.items():
            if manager.magics[kind].get(name) == function:  # else another extension's by now
                del manager.magics[kind][name]
