"""Bad input, interrupts and a dying engine. This file sorts last, since it ends the engine."""

import importlib.util
import os
import pathlib
import signal
import sys

import numpy as np
import pytest
from engines import HOST, new_engine

import kernelext
from engine.helpers import ask, interrupt, once
from kernelext.features.engine import greeting, link
from kernelext.support.errors import Unavailable, UsageError


@pytest.mark.parametrize(
    ("setup", "cell", "message"),
    [
        (
            "job = {'log': [threading.Lock()]}",
            "x, job",
            r"`job\['log'\]\[0\]` \(lock\) can't be sent",
        ),
        ("rows = (n for n in [1])", "x * next(rows)", r"`rows` \(generator\) can't be sent"),
        ("lock = threading.Lock()\ndef f(): lock", "x, f()", r"`lock` \(lock\) can't be sent"),
        ("", "x, gpu", r"`gpu` \(DirectView\) can't be sent"),
        ("", "x.add_(1); y = [(n for n in x)]", r"`y\[0\]` \(generator\) can't be brought back"),
        (
            "log = []",
            "log.append(threading.Lock()); x",
            r"`log\[0\]` \(lock\) can't be brought back",
        ),
    ],
)
def test_a_value_that_cant_be_pickled_is_named(torch_nb, there, setup, cell, message):
    torch_nb(f"import threading\n{setup}")
    with pytest.raises(UsageError, match=f"{message}.*Nothing was changed"):
        there(cell)
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names and not torch_nb.names.get("log")


def test_on_needs_a_view_of_one_engine(torch_nb, gpu, monkeypatch):
    client = gpu.client
    torch_nb.names.update(pool=client.load_balanced_view(), two=client[gpu.targets])
    torch_nb["two"].targets = [gpu.targets, gpu.targets + 1]
    messages = {"gpus": "`gpus` isn't one", "x": "not this Tensor", "two": "has 2 engines"}
    for name, message in (messages | {"pool": "not this LoadBalancedView"}).items():
        with pytest.raises(UsageError, match=message):
            torch_nb(f"%kernels --on {name} x + 1")
    with pytest.raises(Unavailable, match=f"On {HOST}: PyTorch has no device cuda:9"):
        torch_nb("%run_on cuda:9 --on gpu x + 1")
    monkeypatch.setitem(sys.modules, "ipyparallel", None)
    with pytest.raises(Unavailable, match=r"needs ipyparallel.*kernelext\[engine\]"):
        torch_nb("%devices --on gpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.version_info = (3, 99, 0)", "has Python 3.99, and this notebook has 3.1"),
        ("sys.modules['kernelext'] = None", "doesn't have kernelext. Run `pip install"),
        ("sys.modules['cloudpickle'] = None", "doesn't have cloudpickle"),
        ("install('0.0.9')", "has kernelext 0.0.9, and this notebook has 0.1.0"),
        ("install('0.1.0')", "has another build of kernelext"),
    ],
)
def test_an_engine_with_another_python_or_kernelext_is_refused(gpu, change, message, tmp_path):
    setup = f"""
import pathlib, sys
sys.saved = sys.version_info, {{n: sys.modules.pop(n, 0) for n in ("kernelext", "cloudpickle")}}
sys.path.insert(0, {str(tmp_path)!r})
def install(version):
    (folder := pathlib.Path(sys.path[0], "kernelext")).mkdir()
    (folder / "__init__.py").write_text(f'__version__ = "{{version}}"')
{change}
"""
    undo = """
import sys
sys.version_info, modules = vars(sys).pop("saved")
del sys.path[0]
for name, module in modules.items():
    sys.modules.update({name: module}) if module else sys.modules.pop(name, 0)
"""
    link._known.clear()
    ask(gpu, f"exec({setup!r}, {{}})")
    try:
        with pytest.raises(Unavailable, match=f"The engine on {HOST} {message}"):
            kernelext.devices(on=gpu)
    finally:
        ask(gpu, f"exec({undo!r}, {{}})")


def test_another_install_of_the_same_source_is_accepted(tmp_path, monkeypatch):
    here, package = greeting.describe(), pathlib.Path(kernelext.__file__).parent
    for path in package.rglob("*.py"):  # This leaves out the widgets and the bytecode.
        (twin := tmp_path / path.relative_to(package.parent)).parent.mkdir(0o700, True, True)
        twin.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "kernelext/.ipynb_checkpoints").mkdir()
    for stray in (".ipynb_checkpoints/api-checkpoint.py", "._api.py"):
        (tmp_path / "kernelext" / stray).write_bytes(b"\xff")
    monkeypatch.setattr(kernelext.__spec__, "origin", str(tmp_path / "kernelext/__init__.py"))
    assert greeting.describe() == here
    (tmp_path / "kernelext/api.py").write_text("")
    assert greeting.describe() != here


def test_a_package_that_is_missing_or_differs_there(torch_nb, there, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "only_here.py").write_text("__version__ = '1.2'\ndef f(v): return v")
    spec = importlib.util.spec_from_file_location("only_here", folder / "only_here.py")
    monkeypatch.setitem(sys.modules, "only_here", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["only_here"])
    torch_nb("from only_here import f")
    with pytest.raises(Unavailable, match=f"On {HOST}: The cell uses `only_here` 1.2, which isn't"):
        there("y = f(x)")
    monkeypatch.setattr(np, "__version__", "2.0.99")
    there("x * np.pi")
    trace = torch_nb("%fx --on gpu --eager x * np.pi")
    for (finding,) in (torch_nb["run"].findings, trace.findings):
        assert finding.kind == "release" and "(the notebook has 2.0.99)" in finding.message
    monkeypatch.setattr("torch.__version__", "2.1.0+cpu")
    with pytest.raises(Unavailable, match=r"has torch 2.\d+.*, and the notebook has 2.1.0\."):
        there("y = x + 1")
    assert "y" not in torch_nb.names


FOREVER = "x.add_(1); y = 1; sign.touch()\nwhile True:\n    time.sleep(0.01)"


@pytest.fixture
def sign(torch_nb, tmp_path):
    torch_nb(f"import pathlib, time; sign = pathlib.Path({str(tmp_path)!r}) / 'sign'")
    yield tmp_path / "sign"
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names


def test_an_interrupt_on_either_side_stops_the_engines_work(gpu, there, sign):
    once(sign.exists, interrupt)
    with pytest.raises(KeyboardInterrupt):
        there(FOREVER)
    assert there("x.sum().item()") == 10
    sign.unlink()
    once(sign.exists, lambda: gpu.client.send_signal(signal.SIGINT, gpu.targets))
    with pytest.raises(Unavailable, match=f"engine 0 on {HOST} was interrupted"):
        there(FOREVER)
    assert there("x.sum().item()") == 10


def test_we_wait_for_a_busy_engine_and_dont_interrupt_its_work(gpu, there, sign, capsys):
    there("x")
    wait = f"import os, time\nwhile not os.path.exists({str(sign)!r}): time.sleep(0.01)"
    theirs = gpu.client[gpu.targets].apply_async(exec, wait, {})
    once(lambda: "is busy. Waiting" in sys.stderr.getvalue(), interrupt)
    with pytest.raises(KeyboardInterrupt):
        there("y = x.add_(1)")
    capsys.readouterr()
    once(lambda: "is busy. Waiting" in sys.stderr.getvalue(), sign.touch)
    assert there("x.sum().item()") == 10 and theirs.get(5) is None


def test_an_engine_that_dies_is_reported_and_a_new_one_works(
    torch_nb, cluster, gpu, there, sign, monkeypatch
):
    """This comes last, as it ends the engine and then the controller."""
    trace = torch_nb("%fx --on gpu --eager x.sin()")
    pid = ask(gpu, "__import__('os').getpid()")
    once(sign.exists, lambda: os.kill(pid, signal.SIGKILL))
    with pytest.raises(Unavailable, match=f"engine 0 on {HOST} died while it worked"):
        there(FOREVER)
    for attempt in (lambda: there("y = x"), lambda: trace.kernels, lambda: trace.complete):
        with pytest.raises(Unavailable, match=f"engine 0 on {HOST} is gone"):
            attempt()
    assert "sin" in trace.stages["aten"].text and trace.widget()
    torch_nb.names["gpu"] = new_engine(*cluster)
    assert there("x.sum().item()") == 10
    monkeypatch.setattr(link, "SILENCE_AT_FIRST", 0.2)
    monkeypatch.setattr(link, "BUSY_SECONDS", 0.1)
    cluster[0].stop_controller_sync()
    with pytest.raises(Unavailable, match="controller hasn't answered|is gone"):
        there("y = x")
