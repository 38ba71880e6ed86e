"""A program that was written against a release keeps working.

released_interface.json records the exported names, the magics' flags and the results' public
fields. More may be added, but nothing in it may go or change. To record what a new release has
added, run this file as a script.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import textwrap
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import kernelext
import kernelext.model

RECORD = Path(__file__).with_name("released_interface.json")
RESULTS = ("kernelext.model", "kernelext.features.dashboard.board")
RELEASED = json.loads(RECORD.read_text())


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def exports():
    values = {name: getattr(kernelext, name) for name in kernelext.__all__}
    return {name: [] if isinstance(v, type) else parameters(v) for name, v in values.items()}


def magics(shell):
    def flags(magic):
        return [
            f"{flag or action.dest} {type(action).__name__.strip('_')} {action.nargs}"
            for action in magic.parser._actions
            for flag in action.option_strings or [""]
        ]

    return {
        prefix + name: sorted(flags(magic))
        for kind, prefix in (("line", "%"), ("cell", "%%"))
        for name, magic in shell.magics_manager.magics[kind].items()
        if getattr(magic, "__module__", "").startswith("kernelext.")
    }


def fields(kind):
    """Map each public attribute of a class to its parameters, which only a method has."""
    names = set(dir(kind)) - set(dir(tuple if issubclass(kind, tuple) else object))
    names |= set(getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    for base in (base for base in kind.__mro__ if base.__module__.startswith("kernelext.")):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    members = {name: getattr(kind, name, None) for name in sorted(names) if name[0] != "_"}
    return {name: parameters(m) if inspect.isfunction(m) else [] for name, m in members.items()}


def results():
    """Find the results' classes by name, because the modules that define them may move."""
    for module in pkgutil.walk_packages(kernelext.model.__path__, "kernelext.model."):
        importlib.import_module(module.name)
    exports()
    found, pending = {}, [object]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            pending.append(kind)
            if str(kind.__module__).startswith(RESULTS):
                found.setdefault(kind.__name__, set()).add(kind)
    return found


def still_takes(released, present):
    """Say whether every call that fitted the released parameters fits the present ones."""
    positional = [p for p in released if p[1].startswith("POSITIONAL")]
    added = [p for p in present if p not in released]
    return (
        present[: len(positional)] == positional
        and all(p in present for p in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_an_exported_name_takes_the_same_calls(name):
    assert still_takes(RELEASED["exports"][name], exports()[name])


def test_no_module_hides_an_exported_name():
    # Importing `kernelext.devices` would replace the function of that name.
    modules = {module.name for module in pkgutil.iter_modules(kernelext.__path__)}
    assert not modules & set(kernelext.__all__)


def test_every_magic_keeps_its_forms_and_flags(nb):
    present = magics(nb.shell)
    lost = {name: set(flags) - set(present[name]) for name, flags in RELEASED["magics"].items()}
    assert not {name: flags for name, flags in lost.items() if flags}


def test_every_result_keeps_its_public_fields():
    classes, lost = results(), {}
    for name, released in RELEASED["results"].items():
        # Two classes are named Memory.
        candidates = [fields(kind) for kind in classes.get(name.partition("#")[0], ())]
        missing = [
            [f for f, taken in released.items() if f not in now or not still_takes(taken, now[f])]
            for now in candidates
        ]
        lost[name] = min(missing, key=len, default=list(released))
    assert not {name: missing for name, missing in lost.items() if missing}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("%kernels -t cpu -o result --text xp.sin(x)", "Trace"),
        ("%run_on cpu --eager -o result xp.sin(x)", "Run"),
        ("%check -t cpu -o result --text xp.sin(x)", "Check"),
        ("%sparse -o result --text w", "Layout"),
        ("t = %trace xp.sin(x)\n%irdiff -o result --no-kernels --text t t", "Diff"),
    ],
)
def test_a_magic_gives_an_exported_type_whose_fields_can_be_read(either_nb, line, name):
    either_nb(line + ";")
    assert type(either_nb["result"]) is getattr(kernelext, name)
    assert [f for f in RELEASED["results"][name] if not hasattr(either_nb["result"], f)] == []


def test_a_lost_or_changed_parameter_is_noticed():
    released = parameters(lambda a, b=1, *, c=2: None)
    assert still_takes(released, parameters(lambda a, b=1, d=0, *, c=2, **more: None))
    for changed in (lambda a, b=1: 0, lambda a, b=2, *, c=2: 0, lambda a, b=1, *, c=2, d: 0):
        assert not still_takes(released, parameters(changed))


if __name__ == "__main__":
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "kernelext")
    classes = results()
    recorded = {}
    # To record a new type of result, first give it an empty entry.
    for name, released in RELEASED["results"].items():
        candidates = map(fields, classes[name.partition("#")[0]])
        recorded[name] = next(now for now in candidates if released.keys() <= now.keys())
    record = {"exports": exports(), "magics": magics(shell), "results": recorded}
    sections = [
        f'"{section}": {{\n'
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(v)}" for name, v in sorted(rows.items()))
        for section, rows in record.items()
    ]
    RECORD.write_text("{" + "\n},\n".join(sections) + "\n}}\n")
