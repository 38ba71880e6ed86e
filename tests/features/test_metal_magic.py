"""`%%metal`, as a user meets it."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from spare import spare_helper

from kernelext import Trace, Unavailable
from kernelext.emulators.metal import build, cache
from kernelext.support import disk
from kernelext.support.errors import UsageError
from kernelext.targets import devices
from kernelext.views.shader import shader_html
from kernelext.worker import helper

CELL = """

%%metal
#include <metal_stdlib>
using namespace metal;

kernel void scale(device float* out, device float* x, constant float& by,
                  uint i [[thread_position_in_grid]]) {
    out[i] = x[i] * by;
}

template <class T>
kernel void fill(device T* out, constant T& v, uint i [[thread_position_in_grid]]) { out[i] = v; }
template [[host_name("fill_long")]] kernel void fill<long>(device long*, constant long&, uint);
// The end.
"""
BROKEN = """%%metal
kernel void divergent(device float* x, uint i [[thread_position_in_grid]]) {
    x[i] = 0;
    if (i < 3) metal::threadgroup_barrier(metal::mem_flags::mem_device);
}
kernel void endless(device float* x) { while (x[0] > 0) x[1] += 1; }
kernel void overflow(device float* x) { volatile float a[1 << 20]; a[0] = 1; x[0] = a[0]; }
"""
ONE = "kernel void one(device float* x) { x[0] = 1; }"

emulated = pytest.mark.skipif(torch.backends.mps.is_available(), reason="the GPU is used")


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELEXT_CACHE", str(tmp_path_factory.getbasetemp()))
        yield


def refusal(nb, cell):
    with pytest.raises(UsageError) as caught:
        nb.typed(cell)
    assert type(caught.value) in (UsageError, Unavailable)  # which IPython shows with no traceback
    return str(caught.value)


@emulated
def test_kernels_are_bound_and_linked_to_their_lines(torch_nb):
    shader = torch_nb.typed(CELL)
    assert torch_nb("out = torch.empty(4); scale(out, x, 2.0); out").tolist() == [2, 4, 6, 8]
    assert isinstance(shader, Trace)
    assert repr(shader) == "Shader(scale, fill_long; emulated on the CPU)"
    assert shader.scale is shader.functions["scale"] is torch_nb["scale"]
    assert [(k.name, k.language, k.lines) for k in shader.kernels] == [
        ("scale", "metal", (7, 8, 9, 10)),
        ("fill_long", "metal", (13,)),
    ]
    kernel = shader.kernels[0]
    assert [kernel.text.split("\n")[n - 1] for n in kernel.lines_for(9)] == [
        "    out[i] = x[i] * by;"
    ]
    assert shader.stages["metal"].text == CELL.partition("%%metal\n")[2].rstrip()
    with pytest.raises(AttributeError, match="There are: scale, fill_long"):
        shader.scaled  # noqa: B018
    with pytest.raises(Unavailable, match="can't be compiled for h100"):
        shader.on("h100")


@emulated
def test_display(nb, capsys):
    shader = nb.typed(CELL.replace("%%metal", "%%metal --text -o s"))
    assert nb["s"] is shader and shader.as_text
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "scale(device float* out, device float* x, constant float& by)  lines 7-10",
        "fill_long(device T* out, constant T& v)  fill<long> · line 13",
    ]
    page = shader_html(shader)
    assert "2 Metal kernels · emulated on the CPU" in page
    assert "fill&lt;long&gt;" in page and "<long>" not in page


@emulated
def test_nothing_built_is_loaded_into_the_notebook(torch_nb):
    torch_nb.typed(CELL)
    torch_nb("scale(x, x, 2.0)")
    script = "import ctypes; hasattr(ctypes.CDLL(None), 'emu_dispatch')"
    assert torch_nb(script) is False


@emulated
def test_autograd_sees_a_write_and_not_a_read(torch_nb):
    torch_nb.typed(CELL)
    torch_nb("p = torch.ones(4, requires_grad=True); loss = (p * x).sum()")
    torch_nb("scale(torch.empty(4), x, 2.0); loss.backward(retain_graph=True)")
    assert torch_nb["p"].grad.tolist() == [1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch_nb("scale(x, x, 2.0); loss.backward()")
    torch_nb("with torch.inference_mode(): y = torch.zeros(2, dtype=int); fill_long(y, 7)")
    assert torch_nb["y"].tolist() == [7, 7]


@emulated
def test_a_fault_shows_its_line_and_changes_nothing(torch_nb):
    torch_nb.typed(CELL)
    assert refusal(torch_nb, "scale(x, w, 5.0, threads=5)") == (
        "Line 9, in scale: Thread 4 writes out[4], out of bounds: out has 4 elements.\n"
        "   9 | out[i] = x[i] * by;"
    )
    torch_nb.typed(BROKEN)
    assert refusal(torch_nb, "divergent(x)").startswith("Line 4, in divergent: Only 3 of the 4")
    assert refusal(torch_nb, "overflow(x)").startswith("Line 7, in overflow: Thread 0 overflows")
    assert (torch_nb["x"].tolist(), torch_nb["x"]._version) == ([1, 2, 3, 4], 0)


@pytest.fixture
def spare():
    with spare_helper():
        yield


@emulated
@pytest.mark.usefixtures("spare")
@pytest.mark.parametrize("killed", [False, True])
def test_an_endless_kernel_is_interrupted_or_killed(torch_nb, killed):
    torch_nb.typed(CELL)
    torch_nb.typed(BROKEN)
    process = psutil.Process(helper.pid)
    idle = process.cpu_times().user

    def stop_it():
        while process.cpu_times().user < idle + 0.2:
            time.sleep(0.02)
        if killed:
            process.kill()
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=stop_it, daemon=True).start()
    with pytest.raises(Unavailable if killed else KeyboardInterrupt):
        torch_nb("endless(x)")
    assert not process.is_running()
    assert torch_nb("scale(x, x, 2.0); x").tolist() == [2, 4, 6, 8]


@emulated
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("scale(x, x)", "scale(out, x, by) takes 3 arguments, and got 2."),
        ("scale(x, x, 2)", "`by` of scale holds float32, and got int64. Pass a float"),
        ("fill_long(x.long(), 2.5)", "Pass an int."),
        ("scale(x, x.half(), 2.0)", "`x` of scale holds float32, and got float16."),
        ("scale(x, x.double(), 2.0)", "Argument 1 is torch.float64, and Metal has no float64."),
        ("scale(x, x.numpy(), 2.0)", "Argument 1 is a ndarray."),
        ("scale(x, x.to('meta'), 2.0)", "Argument 1 is on meta."),
        ("scale(x, x.to_sparse(), 2.0)", "dense tensors"),
        ("scale(x, [], 2.0)", "Argument 1 is empty."),
        ("fill_long(x.long(), 2**70)", "Argument 1 doesn't fit in 64 bits."),
        ("scale(x, x, 2.0, threads=-1)", "threads is one to three integers"),
        ("scale(x, x, 2.0, threads=4.0)", "threads is one to three integers"),
        ("scale(x, x, 2.0, threads=2**40)", "up to 2**31 threads"),
        ("scale(x, x, 2.0, group_size=2048)", "at most 1024 threads, not 2048."),
        ("scale(x, x, 2.0, group_size=(2, 2))", "differ in their dimensions"),
        ("scale(x, x, 2.0, arg_casts='fp8')", "Unknown cast 'fp8'."),
        ("scale(x, x, error_buf_idx='2')", "error_buf_idx is a buffer's index"),
        ("fill_long(1, 2)", "needs threads="),
    ],
)
def test_wrong_arguments(torch_nb, call, words):
    torch_nb.typed(CELL)
    assert words in refusal(torch_nb, call)


@emulated
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_compile_errors_count_lines_as_the_editor_does(nb, newline):
    cell = "\n%%metal\n\n// größer → 核\n#define K \\\n  2\nkernel void k(device float* x) {\n  x[0] = K; /* ü */\n  NEXT\n}"
    cell = cell.replace("\n", newline)
    message = refusal(nb, cell.replace("NEXT", "x[1] = y;"))
    assert message.startswith("Line 9: ") and message.endswith("\n   9 | x[1] = y;")
    message = refusal(nb, cell.replace("NEXT", "double y;"))
    assert message == "Line 9: Metal has no double. Use float.\n   9 | double y;"
    assert "k" not in nb.names
    nb.typed(cell.replace("NEXT", ""))
    nb["k"](x := torch.zeros(1))
    assert x == 2


@pytest.mark.parametrize("body", ["\n", "// kernel void k() {}", "float f() { return 1; }"])
def test_no_kernel(nb, body):
    assert refusal(nb, f"%%metal\n{body}").startswith("There is no kernel here.")


def test_a_kernel_replaces_only_a_kernel(torch_nb):
    assert re.search(
        r"Line 2: .* replace your Tensor `w`.*del w",
        refusal(torch_nb, f"%%metal\n{ONE.replace('one', 'w')}"),
    )
    assert torch_nb("w.shape") == (4, 4)
    torch_nb(f"%%metal\n{ONE}")
    assert not torch_nb(f"%%metal\n{ONE}").findings
    (finding,) = torch_nb(f"%%metal\n{ONE.replace('one', 'sum')}").findings
    assert (finding.line, finding.message[:30]) == (2, "`sum` now hides Python's own. ")


@emulated
@pytest.mark.parametrize(("name", "words"), [("PATH", "no g++ or clang++"), ("CXX", "no /absent")])
def test_a_compiler_is_missed_and_then_found_by_the_same_helper(nb, monkeypatch, name, words):
    nb.typed(CELL)
    process = helper.pid
    with monkeypatch.context() as patch:
        patch.delenv("CXX", raising=False)
        patch.setenv(name, "/absent")
        assert words in refusal(nb, CELL)
    assert "scale" in nb.typed(CELL).functions
    assert helper.pid == process


@emulated
def test_an_unwritable_cache(nb, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELEXT_CACHE", str(tmp_path / "file"))
    assert f"can't build in {tmp_path}/file/metal: Not a directory." in refusal(nb, CELL)


@emulated
@pytest.mark.parametrize(
    ("complaint", "words"),
    [
        ("kernel.metal:9:1: fatal error: error writing to a.s: No space left on device", "$KERNELEXT_CACHE"),
        ("error: unrecognized option '-std=c++20'", "stand-in can't build this Metal: unrecognized"),
    ],
)  # fmt: skip
def test_a_full_disk_or_an_old_compiler_is_not_blamed_on_a_line(
    nb, monkeypatch, tmp_path, complaint, words
):
    script = tmp_path / "stand-in"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *--version) exit;; esac\necho "{complaint}" >&2\nexit 1\n'
    )
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("KERNELEXT_CACHE", str(tmp_path))
    assert words in refusal(nb, CELL)
    assert not list((tmp_path / "metal").iterdir())


def test_a_build_is_reused_until_it_is_damaged(tmp_path):
    tools = build.Toolchain(build.toolchain().compiler, tmp_path)
    library, _ = tools.kernels(ONE)
    marker = library.with_name("marker")
    marker.touch()
    assert tools.kernels(ONE)[0] == library and marker.exists()
    assert tools.kernels(ONE.replace("1", "2"))[0] != library
    library.unlink()
    assert tools.kernels(ONE)[0].exists() and not marker.exists()


def test_a_full_cache_drops_the_least_recently_used(tmp_path, monkeypatch):
    def use(key, size=100):
        return cache.entry(
            tmp_path, key, lambda folder: (folder / "f").write_bytes(bytes(size)), "f"
        )

    monkeypatch.setattr(disk, "MOST_BYTES", 250)
    first, second = use("first"), use("second")
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    assert {use("first"), use("third")} == set(tmp_path.iterdir())
    assert [use("huge", 1000)] == list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_the_text_for_apples_compiler_keeps_the_cells_lines(nb, monkeypatch):
    """torch's own Python runs. Below it, clang's preprocessor stands in for Apple's compiler."""

    class Library(SimpleNamespace):
        def __dir__(self):
            return list(vars(self))

    def compile_text(text):
        command = ["clang++", "-E", "-xc++", "-"]
        done = subprocess.run(command, input=text.encode("ascii"), capture_output=True)
        if done.returncode:
            raise SyntaxError(done.stderr.decode())
        return Library(by_macro=print, one=print)

    monkeypatch.setattr(devices, "kinds", lambda framework: {"mps", "cpu"})
    monkeypatch.setattr(torch._C, "_mps_compileShader", compile_text, raising=False)
    cell = f"%%metal\n#include <torch/headeronly/macros/Export.h>\n/* ü kernel void no() {{}} */\n{ONE}"
    assert refusal(nb, f"{cell}\n#error stop") == "Line 5: stop\n   5 | #error stop"
    shader = nb.typed(cell)
    assert repr(shader) == "Shader(one, by_macro)"
    assert [kernel.lines for kernel in shader.kernels] == [(4,), ()]
    assert "on the Apple GPU" in shader_html(shader)


@pytest.mark.mps
def test_on_an_apple_gpu(torch_nb):
    assert not torch_nb.typed(CELL).emulated
    assert torch_nb("y = x.to('mps'); scale(y, y, 2.0); y").tolist() == [2, 4, 6, 8]
    cell = (
        "%%metal\n#include <c10/metal/utils.h>\n// ü\nkernel void k(device float* x) { x[0] = y; }"
    )
    assert refusal(torch_nb, cell).startswith("Line 4: ")


def test_two_versions_of_a_kernel_are_one_changed_kernel(torch_nb):
    cell = "%%metal -o {}\nkernel void {}(device float* a, uint i [[thread_position_in_grid]]) {{ a[i] *= {}; }}"
    torch_nb(cell.format("old", "scale", 2))
    torch_nb(cell.format("new", "scale", 3))
    assert [pair.status for pair in torch_nb("%irdiff old new").kernels] == ["changed"]


def test_what_apple_or_torch_would_refuse(torch_nb):
    mixed = "uint2 i [[thread_position_in_grid]], uint t [[thread_position_in_threadgroup]]"
    with pytest.raises(UsageError, match="`uint2 i` and `uint t` differ"):
        torch_nb(f"%%metal\nkernel void k(device float* a, {mixed}) {{}}")
    torch_nb("%%metal\nkernel void second(device float* a, constant float* b) { a[0] = b[1]; }")
    with pytest.raises(UsageError, match="Argument 1 starts with an int"):
        torch_nb("second(x, [1, 2.5], threads=1)")
    assert torch_nb("second(x, [2.5, 7], threads=1); x[0].item()") == 7
