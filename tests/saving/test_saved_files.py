"""Saving is atomic, and a file that can't be loaded is told why."""

import errno
import json
import os
from pathlib import Path

import pytest
from views.made_up import MARKUP, make_trace

import kernelext
from kernelext import saving
from kernelext.support.errors import UsageError

GOOD = Path(__file__).with_name("version1") / "jax.json"
STAGE = {"name": "x", "language": "", "text": "", "links": [], "nodes": [], "terminals": []}
both_forms = pytest.mark.parametrize("name", ["x.json", "x.html"])


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "x.json").write_bytes(data if isinstance(data, bytes) else data.encode())
        return kernelext.load(tmp_path / "x.json")

    return load


@both_forms
@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), UsageError, "Can't save .*No space"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_old_file(tmp_path, monkeypatch, name, step, failure, raised, message):
    def fail(*_):
        raise failure

    (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(raised, match=message):
        make_trace().save(tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_permissions_and_links_are_as_after_a_plain_write(tmp_path):
    plain, saved, link = tmp_path / "plain", tmp_path / "x.json", tmp_path / "link.json"
    plain.touch()
    make_trace().save(saved)
    assert saved.stat().st_mode == plain.stat().st_mode
    saved.chmod(0o600)
    link.symlink_to(saved)
    make_trace(text="new\ntext").save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o600
    assert kernelext.load(saved).stages["jaxpr"].text == "new\ntext"


def test_the_home_folder_and_any_case(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_trace().save("~/My trace.JSON")
    assert (tmp_path / "My trace.JSON").exists()
    assert kernelext.load(Path("~/My trace.JSON")).inputs == ("x",)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x.txt", "must end in .json or .html"),
        ("x", "must end in .json or .html"),
        ("nowhere/x.json", "there is no folder .*nowhere"),
        ("folder.json", "Is a directory"),
    ],
)
def test_a_bad_place_to_save(tmp_path, name, message):
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(UsageError, match=message):
        make_trace().save(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.json"]


def test_a_bad_place_to_load_from(tmp_path):
    for path, message in [
        (tmp_path / "x.json", "x.json: No such file"),
        (tmp_path, "Is a directory"),
        (None, "Expected a file's path, got NoneType"),
    ]:
        with pytest.raises(UsageError, match=message):
            kernelext.load(path)


def test_the_size_limit_holds_both_ways(tmp_path, monkeypatch):
    with (tmp_path / "big.json").open("wb") as sparse:
        sparse.truncate(saving.LIMIT + 10**6)
    with pytest.raises(UsageError, match="201.0 MB, and the limit is 200 MB"):
        kernelext.load(tmp_path / "big.json")
    monkeypatch.setattr(saving, "LIMIT", 100)
    with pytest.raises(UsageError, match="the limit is"):
        make_trace().save(tmp_path / "x.json")
    assert [path.name for path in tmp_path.iterdir()] == ["big.json"]


@both_forms
def test_any_text_is_saved(tmp_path, name):
    odd = f"{MARKUP} é 😀 \0 \r \u2028 \ud800"
    make_trace(text=f"{odd}\n", note=odd).save(tmp_path / name)
    if name == "x.html":
        assert "<img src=x>" not in (tmp_path / name).read_text("utf-8")
    else:
        loaded = kernelext.load(tmp_path / name)
        assert loaded.findings[0].message == odd and loaded.stages["jaxpr"].text == f"{odd}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_rewrote(load, tmp_path, encoding):
    text = json.dumps(json.loads(GOOD.read_bytes()), indent=2, sort_keys=True, ensure_ascii=False)
    load(text.replace("\n", "\r\n").encode(encoding)).save(tmp_path / "edited.json")
    kernelext.load(GOOD).save(tmp_path / "original.json")
    assert (tmp_path / "edited.json").read_bytes() == (tmp_path / "original.json").read_bytes()


def test_a_truncated_file(load):
    data = GOOD.read_bytes().rstrip()
    for size in [*range(1, len(data), 97), len(data) - 1]:
        with pytest.raises(UsageError, match="it is truncated"):
            load(data[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "it is empty"),
        (" \n", "it is empty"),
        ("a,b\n1,2\n", "not a kernelext trace: it isn't JSON"),
        (b"\x80\x04\x95\x01K\x01.", "not a kernelext trace"),
        pytest.param("[" * 100_000, "not a kernelext trace", id="nested"),
        ('{"cells": [], "nbformat": 4}', "it is a notebook"),
        ('{"version": 1}', "JSON, but not a kernelext trace"),
        ("[1]", "JSON, but not a kernelext trace"),
        ('{"format": "kernelext trace", "version": 2}', "newer format, version 2.*Upgrade"),
        ('{"format": "kernelext trace", "version": "1"}', "expected a format version, got '1'"),
        ('{"format": "kernelext trace", "version": 1}', "damaged.*missing required field"),
    ],
)
def test_a_foreign_or_newer_file(load, data, message):
    with pytest.raises(UsageError, match=f"^Can't load .*x.json: .*{message}"):
        load(data)


def test_our_own_page(tmp_path):
    make_trace().save(tmp_path / "x.html")
    with pytest.raises(UsageError, match="an HTML page. Open it in a browser"):
        kernelext.load(tmp_path / "x.html")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (
            "first_stage nodes 1 op",
            7,
            r"Expected `str`, got `int` - at `\$.first_stage.nodes\[1\].op",
        ),
        ("first_stage nodes 1", {"id": 9, "opp": "sin"}, "missing required field `op`"),
        ("first_stage nodes 1 id", -1, ">= 0"),
        ("first_stage nodes 1 origins", [True], "Expected `int`"),
        ("first_stage nodes 1 inputs", [[0, -1]], "a negative output"),
        ("targets cpu costs lines 0 origins", [99], "a cost refers to origin 99"),
        ("targets cpu kernels 0 stages", {"x": STAGE}, "refers to stage name 'x'"),
        ("first_stage nodes 1 origins", [99], "stage 'jaxpr' refers to origin 99"),
        ("first_stage nodes 1 origins", [-1], ">= 0"),
        ("first_stage nodes 1 inputs", [[99, 0]], "refers to node 99"),
        ("first_stage nodes 1 after", [99], "refers to node 99"),
        ("first_stage nodes 1 id", 0, "two nodes with the same id"),
        ("first_stage links 0", [1, 10**12, [0]], "links lines 1 to 1000000000000"),
        ("origins 0", [[5, 1]], "refers to source 5"),
        ("sources", [], "length >= 1"),
        ("target", "tpu", "refers to target 'tpu'"),
        ("targets cpu beside", ["tpu"], "refers to target 'tpu'"),
        ("targets cpu stage_names", [], "refers to stage name 'saved'"),
        ("targets cpu kernel_graph", "asm", "refers to stage 'asm'"),
        ("targets cpu kernels 0 origins", [99], "kernel 'ynn_fusion' refers to origin 99"),
        ("targets cpu times kernels", [1.0], "times for other kernels"),
        ("targets cpu times unattributed", float("nan"), "times.unattributed"),
        ("targets cpu costs", None, "times, but no costs"),
    ],
)
def test_a_file_that_contradicts_itself(load, path, value, message):
    part = document = json.loads(GOOD.read_bytes())
    *parents, last = (int(key) if key.isdigit() else key for key in path.split())
    for key in parents:
        part = part[key]
    part[last] = value
    with pytest.raises(UsageError, match=f"it is damaged: .*{message}"):
        load(json.dumps(document))
