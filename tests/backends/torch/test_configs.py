"""A Triton kernel's autotuning candidates."""

import json
import re
from dataclasses import replace

import pytest

import kernelext
from kernelext import Unavailable
from kernelext.backends.torch.triton import tuning
from kernelext.targets.table import TARGETS, Target
from kernelext.views.trace.export import _outcomes

pytestmark = pytest.mark.triton

# The first candidate turns 128 KiB of floats around in shared memory, which an L4 doesn't have.
TUNED = """
import triton, triton.language as tl

@triton.autotune([triton.Config({"N": n}, num_warps=w) for n, w in [(256, 32), (32, 1), (8, 1)]], [])
@triton.jit
def gram(x, out, N: tl.constexpr):
    tl.static_assert(N >= 16, "N is too small")
    i, k = tl.arange(0, 16), tl.arange(0, N * 8)
    rows = tl.load(x + i[:, None] * 2048 + k[None, :])
    tl.store(out + i[:, None] * 16 + i[None, :], tl.dot(rows, rows.T))

big = torch.ones(16, 2048).half()
"""
LAUNCH = """%%kernels -t l4
out = torch.empty(16, 16)
gram[lambda meta: (256 // meta["N"],)](big, out)
out"""


@pytest.fixture
def trace(torch_nb):
    torch_nb(TUNED)
    return torch_nb(LAUNCH)


@pytest.mark.torch_release
def test_candidates_that_cannot_launch_or_compile_are_marked(trace):
    (kernel,) = trace.kernels
    large, small, broken = kernel.configs
    assert small.values == {"N": 32, "num_warps": 1, "num_stages": 3}
    assert [each.fits for each in kernel.configs] == [False, True, False]
    # Two operands of 16 by 2,048 halves.
    assert (large.shared_bytes, large.occupancy, large.limited_by) == (131072, 0, "shared memory")
    assert "131,072 bytes of shared memory, and l4 gives a block 101,376" in large.problem
    assert "N is too small" in broken.problem and broken.registers is None and not broken.stages
    assert (large.launch.grid, small.launch.grid, small.launch.group) == ((1,), (8,), (32,))
    # The first that can launch is shown, and each has its own code, linked to the kernel's lines.
    assert kernel.config is small and kernel.resources.shared_bytes == small.shared_bytes
    assert kernel.stages["ptx"] == small.stages["ptx"]
    assert ".reqntid 1024" in large.stages["ptx"].text
    sass, source = large.stages["sass"], dict(trace.sources[1].lines)
    for instruction, written in [("HMMA", "tl.dot"), ("LDG", "tl.load")]:
        number = next(n for n, line in enumerate(sass.text.split("\n"), 1) if instruction in line)
        assert written in source[sass.links[number][0].places[-1].line]
    assert not trace.findings

    configs = kernel.configs
    title, head, *rows = repr(configs).split("\n")
    assert title == "gram_0 on l4: 3 configurations, of which 2 can't launch."
    assert head.split()[:4] == ["N", "num_warps", "num_stages", "grid"]
    assert re.fullmatch(r"\[0\] +256 +32 +3 +1 .* 128 KiB +can't launch +shared memory", rows[0])
    assert f"{configs[1].occupancy:.0%}" in rows[1] and "can't compile" in rows[2]
    html = configs._repr_html_()
    assert html.count("<tr>") == 4 and "N is too small" in html
    assert re.search(r"load +x +16 B +yes", repr(trace.kernels[0].accesses))


def test_a_file_keeps_what_was_computed(trace, tmp_path):
    def saved():
        trace.save(tmp_path / "t.json")
        return kernelext.load(tmp_path / "t.json").kernels[0]

    (kernel,) = trace.kernels
    with pytest.raises(Unavailable, match=r"evaluate t.on\('l4'\).kernels\[0\].configs,"):
        saved().configs  # noqa: B018
    assert kernel.ready("config") is None  # saving compiled nothing
    assert kernel.accesses == saved().accesses and saved().tensor_cores
    ptx = kernel.configs[0].stages["ptx"]
    loaded = saved()
    assert loaded.configs == kernel.configs and repr(loaded.configs) == repr(kernel.configs)
    assert loaded.configs[0].stages["ptx"] == ptx
    with pytest.raises(Unavailable, match=r"configs\[0\].stages\['sass'\]"):
        loaded.configs[0].stages["sass"]
    assert json.loads((tmp_path / "t.json").read_text())["version"] == 1
    refused = dict(_outcomes(trace))
    assert ("kernels", 0, "configs", 0, "sass") in refused
    assert not {("kernels", 0, "configs"), ("kernels", 0, "configs", 0, "ptx")} & refused.keys()


@pytest.mark.torch_release
def test_inductors_candidates_follow_the_target(torch_nb, capsys):
    torch_nb("big = torch.ones(2**20)")
    trace = torch_nb("%kernels -t h100 big * 2")
    assert "the first of 2 configs" in capsys.readouterr().out and not trace.findings
    for target, warp in [("h100", 32), ("mi300x", 64)]:
        (kernel,) = trace.on(target).kernels
        assert len(kernel.configs) == kernel.launch.candidates > 1
        for config in kernel.configs:
            block, threads = config.values["XBLOCK"], config.values["num_warps"] * warp
            assert (config.launch.grid, config.launch.group) == ((2**20 // block,), (threads,))
            if "waves_per_eu" not in config.values:
                assert (config.occupancy, config.limited_by) == (1, "warps")
            assert {a.width for a in config.accesses} == {min(16, 4 * block // threads)}
    # LLVM writes its own figure, in waves for each SIMD, of which there can be 8.
    for config in kernel.configs:
        assert f"; Occupancy: {8 * config.occupancy:g}\n" in config.stages["amdgcn"].text
    ptx = trace.kernels[0].stages["ptx"]
    loads = [n for n, line in enumerate(ptx.text.split("\n"), 1) if "ld.global" in line]
    assert {ptx.links[n] for n in loads} == {trace.kernels[0].accesses[0].origins}
    assert trace.on("metal").kernels[0].configs == ()

    # An attached card has only the figures that its driver reports.
    (kernel,) = trace.kernels
    row = TARGETS["h100"].card
    reported = type(row)(row.name, row.arch, row.cores, 2048, 32, row.shared_bytes, row.l2_bytes)
    attached = Target("cuda", "cuda", reported, attached=True)
    config = tuning.attach_generated(kernel, attached, print).config
    assert replace(config, launch=None) == replace(kernel.config, launch=None)


@pytest.mark.torch_release
def test_templates_are_compiled_as_the_card_would_time_them(torch_nb):
    torch_nb("""
        q = torch.ones(16, 16).half()
        f = torch.compile(lambda a, b: (a @ b).relu(), mode="max-autotune")
        r = q.clone()
    """)
    (kernel,) = torch_nb("%kernels -t a100 f(q, r)").kernels
    templates = [each for each in kernel.choices if each.startswith("triton_")]
    assert len(kernel.configs) == len(templates) > 1
    for config, choice in zip(kernel.configs, templates, strict=True):
        assert f"num_stages={config.values['num_stages']}" in choice
        assert config.launch.grid == (1,) and config.fits and config.tensor_cores
        assert f'ttg.num-warps" = {config.values["num_warps"]} ' in config.stages["ttgir"].text
    assert "tl.dot" in kernel.text.split("\n")[config.products[0].line - 1]
    assert kernel.config.values == kernel.configs[0].values
