"""This script writes the TypeScript types of the widgets' messages from the Python ones.

Run it after changing a `messages.py` under kernelext/views/, or a type that one of them uses. Its
output is committed, so that building the widgets needs no Python.
"""

import dataclasses
import importlib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from msgspec import Struct, UnsetType

from kernelext.model import Node, Origin

COMMAND = "python scripts/generate_messages.py"
SOURCES = Path(__file__).parents[1] / "widgets" / "src"
SHARED = ("messages", "trace.messages")  # the modules behind widgets/src/messages.ts
WIDGETS = ("diff", "op", "refs", "sparse")  # each has a messages.py and a messages.ts of its own
WIDTH = 100  # as in widgets/biome.json

# `pack` sends an Origin as its id.
PLAIN = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    Origin: "number",
}


class File:
    """A File collects the declarations of one messages.ts, each after those that it uses."""

    def __init__(self, modules: tuple[str, ...], shared: "File | None" = None) -> None:
        self.modules = modules
        self.shared = shared.names if shared else {}
        self.imported: set[str] = set()
        self.names: dict[Any, str] = {}
        self.declarations: list[str] = []
        for module in modules:
            self.add(importlib.import_module(f"kernelext.views.{module}"))

    def add(self, module: Any) -> None:
        """Declare a module's whole-number constants, its type aliases and its own Structs."""
        members = {k: v for k, v in vars(module).items() if k[0].isupper()}
        if constants := [f"export const {k} = {v};" for k, v in members.items() if type(v) is int]:
            self.declarations.append("\n".join(constants))
        for name, value in members.items():
            if get_origin(value):
                self.declare(value, name, f"export type {name} = {self.spell(value)};")
            elif isinstance(value, type) and value.__module__ == module.__name__:
                self.spell(value)

    def declare(self, hint: Any, name: str, declaration: str) -> None:
        if name in self.names.values():
            raise TypeError(f"Two types that {self.modules[-1]} uses are both named {name}.")
        self.names[hint] = name
        self.declarations.append(declaration)

    def spell(self, hint: Any) -> str:
        """Return a Python type as TypeScript, first declaring any class that it needs."""
        if hint in self.shared:
            self.imported.add(self.shared[hint])
        if name := PLAIN.get(hint) or self.shared.get(hint) or self.names.get(hint):
            return name
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Literal:
            return " | ".join(f'"{a}"' if type(a) is str else str(a).lower() for a in arguments)
        if origin in (Union, UnionType):
            return " | ".join(self.spell(each) for each in arguments if each is not UnsetType)
        if origin is list or (origin is tuple and arguments[-1] is ...):
            item = self.spell(arguments[0])
            is_union = get_origin(arguments[0]) in (Union, UnionType, Literal) and " | " in item
            return f"({item})[]" if is_union else f"{item}[]"
        if origin is tuple:
            return f"[{', '.join(map(self.spell, arguments))}]"
        if origin in (dict, Mapping):
            return f"Record<{', '.join(map(self.spell, arguments))}>"
        if hasattr(hint, "_fields"):
            self.declare(hint, hint.__name__, self.named_tuple(hint))
        elif dataclasses.is_dataclass(hint) or (not origin and issubclass(hint, Struct)):
            name = "GraphNode" if hint is Node else hint.__name__  # the DOM has a Node
            self.declare(hint, name, self.interface(hint, name))
        else:
            raise TypeError(f"A message can't hold {hint!r}, which has no TypeScript form.")
        return self.names[hint]

    def named_tuple(self, cls: type) -> str:
        items = [f"{name}: {self.spell(hint)}" for name, hint in get_type_hints(cls).items()]
        start = f"export type {cls.__name__} = ["
        line = f"{start}{', '.join(items)}];"
        return line if len(line) <= WIDTH else "\n".join([start, *(f"  {i}," for i in items), "];"])

    def interface(self, cls: type, name: str) -> str:
        lines = [f"export interface {name} {{"]
        for field, hint in get_type_hints(cls).items():
            optional, spelled = UnsetType in get_args(hint), self.spell(hint)
            if cls is Node and field not in ("id", "op"):  # `pack` leaves out its empty fields
                optional, spelled = True, spelled.removesuffix(" | null")
            lines.append(f"  {field}{'?' * optional}: {spelled};")
        return "\n".join([*lines, "}"])

    def text(self) -> str:
        paths = " and ".join(f"kernelext/views/{m.replace('.', '/')}.py" for m in self.modules)
        header = f"// Generated from {paths}.\n// Don't edit this file. To renew it, run: {COMMAND}"
        imports = f'import type {{ {", ".join(sorted(self.imported))} }} from "../messages";'
        return "\n\n".join([header, *[imports] * bool(self.imported), *self.declarations]) + "\n"


def generated() -> dict[Path, str]:
    """Return the text that each messages.ts should have."""
    shared = File(SHARED)
    files = {name: File((f"{name}.messages",), shared) for name in WIDGETS}
    return {
        SOURCES / name / "messages.ts": file.text() for name, file in {".": shared, **files}.items()
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
