"""Giving a class of the model a field with a default is all that it takes to save and load it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import MISSING
from pathlib import Path

import pytest

import kernelext
from kernelext.model import Node
from kernelext.saving import schema

FILES = Path(__file__).with_name("version1")
# By file: a line of today's model, and the lines that a later release might add after it.
ADDED = {
    "stage.py": (
        "    launch: Launch | None = None\n",
        "    made_up: bool = False\n"
        "    frames: tuple['Frame', ...] = ()\n"
        "    counts: dict[int, float] = field(default_factory=dict)\n",
    ),
    "trace.py": ("    opens_on: str", "    chosen: tuple[Kernel, ...] = ()\n"),
    "lazy.py": ("    graphs: tuple[LazyGraph, ...] = ()\n", "    steps: int = 2\n"),
}
FRAME = """
@dataclass(frozen=True)
class Frame:
    function: str
    origin: Origin | None = None
"""
SCRIPT = """
import dataclasses, sys, kernelext
from kernelext.model.stage import Frame

files = sys.argv[1]
trace, lazy = (kernelext.load(f"{files}/{name}.json") for name in ("jax", "lazy"))
first, *rest = trace.kernels
assert (first.made_up, first.frames, first.counts, trace.chosen) == (False, (), {}, ())
assert lazy.stages["lazy"].steps == 2
trace.save("defaults.json")

frames = Frame("f", trace.origins[1]), Frame("g")
trace.kernels = dataclasses.replace(first, made_up=True, frames=frames, counts={1: 0.5}), *rest
trace.chosen = trace.kernels[:2]
trace.save("jax.json")
loaded = kernelext.load("jax.json")
assert (loaded.kernels, loaded.chosen) == (trace.kernels, trace.chosen)
assert loaded.kernels[0].frames[0].origin is loaded.origins[1]

lazy.stages.computed["lazy"] = dataclasses.replace(lazy.stages["lazy"], steps=3)
lazy.save("lazy.json")
assert kernelext.load("lazy.json").stages["lazy"].steps == 3
"""


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """A folder of the files that a copy of the package wrote, once its model had more fields."""
    folder = tmp_path_factory.mktemp("later")
    model = shutil.copytree(Path(kernelext.__file__).parent, folder / "kernelext") / "model"
    for name, (line, added) in ADDED.items():
        source = (model / name).read_text()
        assert source.count(line) == 1
        end = source.index("\n", source.index(line)) + 1
        (model / name).write_text(
            source[:end] + added + source[end:] + FRAME * (name == "stage.py")
        )
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, "-c", SCRIPT, FILES], cwd=folder, env=environment, check=True)
    return folder


def contents(path):
    return json.loads(path.read_bytes()) | {"written_by": ""}


def test_a_new_field_at_its_default_is_left_out(later):
    assert contents(later / "defaults.json") == contents(FILES / "jax.json")


@pytest.mark.parametrize("name", ["jax.json", "lazy.json"])
def test_a_file_with_unknown_fields_is_version_1_and_loads_without_them(later, name, tmp_path):
    assert contents(later / name)["version"] == 1
    assert contents(later / name) != contents(FILES / name)
    kernelext.load(later / name).save(tmp_path / name)
    assert contents(tmp_path / name) == contents(FILES / name)


def test_the_defaults_that_version_1_leaves_out_never_change():
    released = {"name": "", "flops": 0, "nbytes": 0, "runs": 1, "backward": False}
    released |= dict.fromkeys(["inputs", "outputs", "group", "origins", "details", "after"], ())
    released |= dict.fromkeys(
        ["text_line", "opens", "layout", "sharding", "effect", "ref", "index"]
    )
    released |= dict.fromkeys(["id", "op"], MISSING)
    assert {name: schema.fields(Node)[name].default for name in released} == released
