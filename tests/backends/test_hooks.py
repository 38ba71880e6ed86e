"""Every private name of a framework that we use is declared, and is there in this release."""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest

from kernelext.cell import framework

PACKAGE = Path(__file__).parents[2] / "kernelext"
FRAMEWORKS = {"torch": "torch", "triton": "torch", "jax": "jax", "jaxlib": "jax"}
# The Triton emulator extends Triton's own insides.
EXEMPT = ("emulators/triton/",)
# These belong to Python, argparse and ctypes.
PYTHONS = {
    "_actions",
    "_asdict",
    "_current_frames",
    "_fields",
    "_getframe",
    "_handle",
    "_lru_cache_wrapper",
    "_replace",
}
OWN = ("self", "cls")
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def hooks_of(name):
    return framework.backend(name, "hooks")


def is_private(dotted):
    return any(re.fullmatch(r"_\w+(?<!__)", part) for part in dotted.split("."))


def nodes(kind, exempt=EXEMPT):
    for path, tree in TREES.items():
        if not path.startswith(exempt):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports():
    for path, node in nodes(ast.Import | ast.ImportFrom):
        start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((path, start + alias.name) for alias in node.names)


@pytest.mark.torch_release
@pytest.mark.jax_release
@pytest.mark.parametrize("name", framework.TESTED)
def test_every_hook_resolves(name):
    groups = hooks_of(name).HOOKS.groups
    assert len(groups) > 1
    assert [finding.message for group in groups for finding in group.findings()] == []


@pytest.mark.torch_release
@pytest.mark.jax_release
@pytest.mark.parametrize("name", framework.TESTED)
def test_attributes_of_instances_are_still_in_the_frameworks_source(name):
    for attribute, module in hooks_of(name).INSTANCE_ATTRIBUTES.items():
        if importlib.util.find_spec(module.partition(".")[0]):
            assert re.search(
                rf"\b{attribute}\b", inspect.getsource(importlib.import_module(module))
            )


def test_no_private_name_is_imported():
    ours = [(path, name) for path, name in imports() if name.split(".")[0] in FRAMEWORKS]
    assert ours
    assert [(path, name) for path, name in ours if is_private(name)] == []


def test_only_back_ends_patch():
    patching = {path for path, name in imports() if "mock" in name.split(".")}
    for path, node in nodes(ast.Attribute):
        if node.attr in ("wrapping", "replacing"):
            patching.add(path)
    patching.remove("features/engine/patches.py")  # it repeats the user's own patches on an engine
    assert patching
    assert [path for path in patching if not path.startswith("backends/")] == []


def test_every_private_attribute_is_ours_or_declared():
    known = PYTHONS | {node.name for _, node in nodes(ast.FunctionDef | ast.ClassDef, ())}
    known |= {n.target.id for _, n in nodes(ast.AnnAssign, ()) if isinstance(n.target, ast.Name)}
    known |= {n.attr for _, n in nodes(ast.Attribute, ()) if ast.unparse(n.value) in OWN}
    for name in framework.TESTED:
        groups = hooks_of(name).HOOKS.groups
        known |= {hook.path[-1] for group in groups for hook in group.hooks.values()}
        known |= hooks_of(name).INSTANCE_ATTRIBUTES.keys()
    wrong = set()
    for path, node in nodes(ast.Attribute):
        direct = re.fullmatch(r"(\w+)[\w.]*", ast.unparse(node))
        if is_private(node.attr) and (
            node.attr not in known or (direct and direct[1] in FRAMEWORKS)
        ):
            wrong.add((path, ast.unparse(node)))
    assert not wrong


def test_every_hook_that_is_used_is_declared():
    owners = {path: name.split(".")[2] for path, name in imports() if name.endswith(".hooks")}
    used = [
        (owners[path], node.attr)
        for path, node in nodes(ast.Attribute)
        if path in owners and ast.unparse(node.value) == "hooks"
    ]
    assert len(used) > 100
    for name, attribute in used:
        declared = (hook for group in hooks_of(name).HOOKS.groups for hook in group.hooks)
        assert attribute in {*declared, *vars(hooks_of(name))}


@pytest.mark.parametrize("name", framework.TESTED)
def test_the_tested_releases_are_those_that_pip_installs(name):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    oldest, newest = framework.TESTED[name]
    major, minor = newest.split(".")
    requirement = project["optional-dependencies"][name][0]
    assert re.fullmatch(rf"{name}>={oldest}[.\d]*,<{major}.{int(minor) + 1}", requirement)


def test_a_release_outside_the_range_gets_one_line_once(either_nb, monkeypatch, capsys):
    name = either_nb["xp"].__name__.partition(".")[0]
    either_nb("%trace --text xp.sin(x)")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(f"{name}.__version__", "9.1.0")
    assert either_nb("%trace --text xp.sin(x)").inputs == ("x",)
    either_nb("%trace --text xp.cos(x)")
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{name} 9.1.0" in line and " to ".join(framework.TESTED[name]) in line
