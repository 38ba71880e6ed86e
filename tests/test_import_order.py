"""Imports go one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kernelext"
# A part may import those on earlier lines.
ORDER = [
    "errors wording progress garbage caches jaxprs",
    "model cell.text",
    "cell.files saving costs",
    "interrupts diffing",
    "cell worker history",
    "hardware",
    "targets layouts",
    "frontends emulators",
    "runtime atlas recompiling timelines timing",
    "checks",
    "views api",
    "magics twins",
    "__init__",
]
LEVELS = {part: level for level, line in enumerate(ORDER) for part in line.split()}
# A result shows and saves itself, so its methods import these when they are called.
ON_CALL = {("model", "views"), ("model", "saving"), ("model", "layouts"), ("layouts", "views")}
NO_FRAMEWORK = {"model", "views", "saving", "diffing", "magics", "history"}


def part_of(names):
    return ".".join(names[:2]) if ".".join(names[:2]) in LEVELS else names[0]


def imports(part):
    """Each imported name, split at its dots, with whether the module imports it as it loads."""
    for path in PACKAGE.rglob("*.py"):
        if part_of(path.relative_to(PACKAGE).with_suffix("").parts) != part:
            continue
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((base + n.name.split("."), node in tree.body) for n in node.names)


def test_every_part_has_its_place():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {p for p in LEVELS if "." not in p}


@pytest.mark.parametrize("part", LEVELS)
def test_a_part_imports_only_those_before_it(part):
    wrong = set()
    for names, on_load in imports(part):
        if names[0] == "kernelext" and names[1:] and (other := part_of(names[1:])) != part:
            if LEVELS[other] >= LEVELS[part] and (on_load or (part, other) not in ON_CALL):
                wrong.add(".".join(names))
        elif names[0] in ("jax", "torch", "triton") and part in NO_FRAMEWORK:
            wrong.add(".".join(names))
    assert not wrong
