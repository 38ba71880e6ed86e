"""What other machines do differently, as far as this one can show it for real."""

import dataclasses
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from emulation import emulator
from magics.test_magics import in_fresh_shell

from kernelext import Unavailable
from kernelext.backends.jax.xla.dumps import Dumps
from kernelext.backends.torch import devices as torch_devices
from kernelext.backends.torch.helper.generate import Lowered
from kernelext.backends.torch.parts import Generated
from kernelext.features.check.torch import reference
from kernelext.features.check.torch.helper import wrapper
from kernelext.model import Device
from kernelext.targets import needs, table
from kernelext.targets.card import Card
from kernelext.worker import Worker, channel

CPUS = [Device("jax", "cpu:0", ""), Device("torch", "cpu:0", "")]


def commands(devices=CPUS):
    return {
        (row.framework, row.target): [need.command for need in row.needs]
        for row in needs.targets(devices)
    }


@pytest.fixture
def only(monkeypatch, tmp_path):
    """Leaves just the named programs on PATH."""

    def keep(*names):
        for name in names:
            (tmp_path / name).symlink_to(shutil.which(name) or pytest.skip(f"needs {name}"))
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CXX", raising=False)

    return keep


@pytest.mark.skipif(sys.platform != "linux", reason="the commands are Linux's")
def test_each_missing_program_and_package_has_its_command(only, monkeypatch):
    only()
    for module in ("triton", "jax_cuda12_plugin", "jax_cuda13_plugin"):
        monkeypatch.setitem(sys.modules, module, None)
    found = commands()
    assert found["torch", "cpu"] == found["torch", "metal"] == ["apt install g++"]
    assert found["torch", "h100"] == found["torch", "mi300x"] == ["%pip install triton"]
    assert found["jax", "cpu"] == ["apt install binutils"]
    assert found["jax", "t4"] == ['%pip install "jax[cuda13]"']
    assert found["jax", "tpu"] == found["jax", "metal"] == [None]
    monkeypatch.setitem(sys.modules, "torch", None)
    assert {c for key, (c,) in commands().items() if key[0] == "torch"} == {"%pip install torch"}


@pytest.mark.skipif(sys.platform != "linux", reason="on a Mac, Inductor takes clang")
def test_with_llvm_alone_only_inductor_lacks_something(only, monkeypatch):
    only("clang++", "llvm-objdump")
    found = commands()
    assert found["torch", "cpu"] == ["CXX=clang++ jupyter lab"]
    assert found["torch", "metal"] == found["jax", "cpu"] == []
    monkeypatch.setenv("CXX", "clang++")
    assert commands()["torch", "cpu"] == []
    assert "clang version" in dict(needs.versions())["C++"]


def test_devices_prints_the_commands_with_neither_framework():
    printed = in_fresh_shell("%devices --text", before="sys.modules.update(jax=None, torch=None)")
    (row,) = [line for line in printed.splitlines() if line.startswith("torch ")]
    assert "cpu, metal, t4" in row and row.endswith("no PyTorch. Run `%pip install torch`")


def test_assembly_with_llvms_objdump_or_none(jax_nb, only, tmp_path):
    first, second = (jax_nb(f"%kernels -t cpu jnp.sqrt(x + {n}.25)") for n in (71, 72))
    only("llvm-objdump")
    assert "sqrt" in first.kernels[0].stages["asm"].text
    (tmp_path / "llvm-objdump").unlink()
    with pytest.raises(Unavailable, match="apt install binutils"):
        second.stages["asm"]


@pytest.mark.skipif(not (shutil.which("clang++") and shutil.which("llvm-objdump")), reason="LLVM")
def test_assembly_of_apple_silicons_objects(tmp_path):
    for name, operator in {"sum": "+", "product": "*"}.items():
        source = f'extern "C" float {name}(float a, float b) {{ return a {operator} b; }}'
        command = f"clang++ --target=arm64-apple-macos13 -O1 -c -xc++ - -o {name}.o".split()
        subprocess.run(command, input=source.encode(), cwd=tmp_path, check=True)
    dumps = Dumps(tmp_path, ("asm",))
    assert "fadd" in dumps.of_kernel("sum", (), "asm").text
    assert "fmul" in dumps.of_kernel("product", (), "asm").text


def test_the_emulator_with_apples_standard_library(tmp_path_factory):
    probe = [
        "clang++",
        "-stdlib=libc++",
        "-xc++",
        "-include",
        "limits",
        "-fsyntax-only",
        "/dev/null",
    ]
    if not shutil.which("clang++") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs clang++ and libc++")
    source = """using namespace metal;
    kernel void k(device float* x, uint i [[thread_position_in_grid]]) { x[i] = sin(abs(x[i])); }"""
    x = torch.tensor([-1.0, 2.0])
    with emulator(tmp_path_factory, "clang++", "-stdlib=libc++") as build:
        build(source).k(x)
    torch.testing.assert_close(x, torch.tensor([1.0, 2.0]).sin())


def test_a_metal_wrapper_can_allocate_when_it_is_not_emulated(torch_nb):
    """A library call needs no kernel, so with the device's name changed it runs anywhere."""
    stage = torch_nb("%kernels -t metal w @ w").stages["wrapper"]
    stage = dataclasses.replace(
        stage, text=stage.text.replace("'mps:0'", "'cpu'").replace("'mps'", "'cpu'")
    )
    generated = Generated(False, {"wrapper": stage})
    run = wrapper.Wrapper(generated, Lowered(None, {}, {}), [wrapper.Log()], real=True)
    assert run([torch.eye(4) * 2])[0].tolist() == (torch.eye(4) * 4).tolist()


def test_another_devices_random_numbers_come_from_the_cpus_stream():
    def draw(device):
        torch.manual_seed(0)
        noise = torch.empty(50, device=device)
        assert noise.uniform_() is noise
        dropped = torch.native_dropout(noise, 0.5, True)
        return [*dropped, torch.randn(40, device=device)], torch.get_rng_state()

    expected, state = draw("cpu")
    with reference.DrawnOnTheCpu():
        got, after = draw(torch_devices.device("lazy:0"))
    assert {tensor.device.type for tensor in got} == {"lazy"}
    torch.testing.assert_close(([t.cpu() for t in got], after), (expected, state))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "card", "stage", "word"),
    [
        ("cuda", Card("NVIDIA L4", "sm_89", 58, 1536, 32, 101376, 2**25, 2**34), "ptx", "sm_89"),
        ("rocm", Card("Radeon", "gfx1100", 48, 2048, 32, 65536, 2**22, 2**34), "amdgcn", "gfx1100"),
    ],
)
def test_kernels_for_a_card_that_is_not_in_the_table(
    torch_nb, monkeypatch, kind, card, stage, word
):
    monkeypatch.setitem(table.TARGETS, "mine", table.Target("mine", kind, card))
    (kernel,) = torch_nb("%kernels -t mine w.softmax(1)").kernels
    assert word in kernel.stages[stage].text
    assert kernel.launch.group[0] % 32 == 0


def test_the_helper_ignores_the_users_socket_timeout(monkeypatch):
    monkeypatch.setattr(channel, "_MOST_AT_ONCE", 1000)
    worker = Worker({})
    socket.setdefaulttimeout(1e-6)
    try:
        assert worker.call("builtins:bytes.upper", b"ab" * 10**5) == b"AB" * 10**5
    finally:
        socket.setdefaulttimeout(None)
        worker.stop()
