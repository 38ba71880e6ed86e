"""This module packs a cell, and only what it reaches, in the notebook."""

import dataclasses
import sys
import types
from dataclasses import dataclass
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from kernelext.cell import kinds, syntax
from kernelext.cell.framework import TITLES
from kernelext.cell.program import Program
from kernelext.cell.reach import Found
from kernelext.cell.walk import BY_NAME
from kernelext.features.engine import code, patches, settings
from kernelext.features.engine.packing import Packer, Refused, frameworks
from kernelext.features.engine.parcels import Call, Parcel, Unpacker
from kernelext.features.engine.pieces import Pieces
from kernelext.support.users_code import is_users

_MODULE_FACTS = ("__name__", "__package__", "__file__", "__path__")
_USABLE_COPIES = {"logging", "typing", "threading", "kernelext", "_io", "io"}


@dataclass(frozen=True)
class Scope:
    """A Scope describes one namespace of the user's. The parcel holds the variables in it."""

    facts: dict[str, Any]
    is_module: bool


@dataclass(frozen=True)
class Task:
    """A Task is a cell on its way to an engine."""

    feature: str
    parcel: Parcel
    scopes: tuple[Scope, ...]
    sources: dict[str, tuple[str, int | None, int]]  # by file name
    releases: dict[str, str | None]  # of the installed packages that it uses
    submodules: tuple[str, ...]  # of those packages, which its code names only as attributes


@dataclass(frozen=True)
class Contents:
    """This is the last value in a task's parcel."""

    program: Program
    flags: dict[str, Any]
    settings: dict[str, Any]
    objects: list[Any]  # those whose changes come back. An answer refers to them by number.
    rebuilt: set[int]  # the numbers of those that the packer made anew from their parts
    lasting: dict[str, Any]  # what each framework wants to find again in the next run
    patches: list[patches.Patch]


class Sender(Packer):
    failure = "can't be sent to the engine"

    def __init__(self, program: Program, pieces: Pieces) -> None:
        super().__init__(pieces)
        self.origin = "in the notebook"
        self.namespaces: list[dict[str, Any]] = []
        self.objects: list[Any] = []
        self._program = program
        self._scopes: list[Scope] = []
        self._numbers: dict[int, int] = {}
        self._modules: dict[int, types.ModuleType] = {}  # the user's own, as objects
        self._sent: set[tuple[int, str]] = set()
        self._mentions: set[str] = set()
        self._files = {program.filename}
        self._patches: dict[str, list[patches.Patch]] = {}  # by package

    def task(self, feature: str, flags: dict[str, Any]) -> Task:
        program = self._program
        lasting = {}
        if feature == "run_on" and not flags["eager"]:
            lasting = {name: f.mark_lasting(self, program) for name, f in frameworks().items()}
        chosen = self.add_variables()
        self.objects = self._kept()
        rebuilt = {at for at, each in enumerate(self.objects) if id(each) in self.rebuilt}
        cell = dataclasses.replace(program, namespace=self.namespace(program.namespace))
        patched = [each for found in self._patches.values() for each in found]
        self.add("the cell", Contents(cell, flags, chosen, self.objects, rebuilt, lasting, patched))
        return Task(
            feature,
            self.parcel(),
            tuple(self._scopes),
            {name: code.source_of(name) for name in self._files if is_users(name)},
            {name: release_of(name) for name in self._installed()},
            tuple(self._submodules()),
        )

    def add_variables(self) -> dict[str, Any]:
        """Add all that the cell reaches, and return the settings that it is to run under."""
        program = self._program
        self._read_cell()
        for name, value in program.local.items():
            self._variable(name, None, value)
        names = [*program.reads, *(program.names.strings if program.reflective else ())]
        for name in dict.fromkeys(names):
            if name in program.namespace and name not in program.local:
                self._variable(name, program.namespace, program.namespace[name])
        self._modules_attributes()
        self._add_patches()
        chosen = settings.read(self.packages & TITLES.keys(), leaving=True)
        self.add("the notebook's settings", Call(_nothing, (chosen,)))
        self._modules_attributes()
        return chosen

    def variables(self) -> list[Found]:
        program = self._program
        found = [
            Found(name, program.lookup(name)) for name in program.reads if program.defines(name)
        ]
        others = ((name, self.namespaces[at]) for at, name in sorted(self._sent))
        return found + [Found(name, names[name]) for name, names in others]

    def check(self, value: Any) -> None:
        super().check(value)
        kind = type(value)
        if kind.__name__ in ("EmulatedKernel", "_mps_MetalKernel"):
            raise Refused("A `%%metal` kernel is compiled for the machine that ran that cell.")
        packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
        is_usable = issubclass(kind, InteractiveShell) or not _USABLE_COPIES.isdisjoint(packages)
        if not is_usable and kinds.is_outside(kind):
            raise Refused("The cell would act on a copy of it there, to no effect here.")

    def namespace(self, names: dict[str, Any]) -> Any:
        return Call(Unpacker.globals_at, (self, self._number(names)))

    def globals_for(self, function: types.FunctionType) -> dict[str, Any]:
        names = function.__globals__
        self._read(function.__code__, names)
        found = super().globals_for(function)
        used = syntax.global_names(function.__code__)
        if not BY_NAME.isdisjoint(used.loaded):
            found |= {name: names[name] for name in sorted(used.strings & names.keys())}
        self._sent.update((self._number(names), name) for name in found)
        return found

    def _module(self, module: types.ModuleType) -> Any:
        if not code.is_own_module(module):
            return super()._module(module)
        self._include(module)
        self.rebuilt.add(id(module))
        return Unpacker.module_at, (self, self._number(vars(module), is_module=True))

    def _number(self, names: dict[str, Any], is_module: bool = False) -> int:
        if id(names) not in self._numbers:
            self._numbers[id(names)] = len(self.namespaces)
            self.namespaces.append(names)
            module = sys.modules.get(str(names.get("__name__")))
            is_module |= names is self._program.namespace or getattr(module, "__dict__", 0) is names
            facts = {name: names[name] for name in _MODULE_FACTS if name in names}
            facts |= {"__path__": []} if "__path__" in facts else {}
            self._scopes.append(Scope({"__name__": "__main__"} | facts, is_module))
            if parent := sys.modules.get(str(names.get("__name__")).rpartition(".")[0]):
                self._number(vars(parent), is_module=True)
        return self._numbers[id(names)]

    def _include(self, module: types.ModuleType) -> None:
        self._number(vars(module), is_module=True)
        self._modules[id(module)] = module

    def _variable(self, name: str, names: dict[str, Any] | None, value: Any) -> None:
        if names is None:
            self.add(f"`{name}`", value)
            return
        self._sent.add((self._number(names), name))
        self.add(f"`{name}`", Call(dict.__setitem__, (self.namespace(names), name, value)))

    def _read_cell(self) -> None:
        program = self._program
        for each in filter(None, (program.star_imports, program.for_running().__code__)):
            for name, taken in code.imports(each, None):
                code.import_if_own(name, taken)
                if name in sys.modules and not code.is_own_module(sys.modules[name]):
                    self.packages.add(name.partition(".")[0])
            self._read(each, program.namespace)

    def _read(self, source: types.CodeType, names: dict[str, Any]) -> None:
        """Note what some code of the user's mentions, and the user's modules that it imports."""
        used = syntax.global_names(source)
        self._mentions |= used.attributes | used.strings
        self._files.add(source.co_filename)
        for name, taken in code.imports(source, names.get("__package__")):
            parts = name.split(".")
            for module in (sys.modules.get(".".join(parts[: n + 1])) for n in range(len(parts))):
                if module and code.is_own_module(module):
                    self._include(module)
                    public = vars(module).get("__all__") or [n for n in vars(module) if n[0] != "_"]
                    self._mentions |= {*public, "__all__"} if "*" in taken else set(taken)

    def _modules_attributes(self) -> None:
        """Send those variables of the user's modules that any code sent so far mentions."""
        while unsent := [
            (name, names)
            for names in map(vars, self._modules.values())
            for name in sorted(self._mentions & names.keys())
            if (self._number(names), name) not in self._sent
            if name == "__all__" or name not in (*_MODULE_FACTS, "__builtins__", "__spec__")
        ]:
            for name, names in unsent:
                self._variable(name, names, names[name])

    def _installed(self) -> list[str]:
        return sorted(self.packages - sys.stdlib_module_names - {"kernelext", "cloudpickle"})

    def _add_patches(self) -> None:
        for package in self._installed():
            if package not in self._patches:
                self._patches[package] = list(patches.find(package))
            for owner, name, value in self._patches[package]:
                self.add(f"`{owner.__name__}.{name}`", (owner, value))

    def _kept(self) -> list[Any]:
        """List the pickled objects that the notebook holds. A second pickling meets those again.

        The others were made for the occasion, as by a `__getstate__`.
        """
        second = Sender(self._program, {})
        second._patches = self._patches
        second.add_variables()
        again, pickled = second.memo.copy(), self.memo.copy()
        second.clear_memo()
        kept = (
            each for key, (_, each) in pickled.items() if key in again and key not in self.named
        )
        return [each for each in kept if not kinds.is_atom(each)]

    def _submodules(self) -> list[str]:
        split = (name.split(".") for name in list(sys.modules))
        return [
            ".".join(parts)
            for parts in split
            if parts[1:] and parts[0] in self.packages and self._mentions.issuperset(parts[1:])
        ]


def release_of(package: str) -> str | None:
    """Return an imported package's version, less a build's label such as "+cu130"."""
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version).partition("+")[0] if isinstance(version, str) else None


def _nothing(value: Any) -> None:
    """Pickle a value early, so that the code in it is known."""
