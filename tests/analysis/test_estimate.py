"""`Trace.estimate` as users meet it: its parts add up, its gaps are told, and it comes first."""

import math
import re

import pytest

import kernelext
from kernelext.targets import needs
from kernelext.views.trace.static import static_html
from kernelext.views.trace.text import trace_text

LARGE = "x, w = torch.empty(8192, 4096, device='meta'), torch.empty(4096, 4096, device='meta')"
CELL = "h = x @ w\nh.relu().sum(1)"


@pytest.mark.torch_release
@pytest.mark.parametrize("flags", ["", "--eager"])
def test_kernels_and_lines_add_up_to_the_whole(torch_nb, flags):
    torch_nb(LARGE)
    trace = torch_nb(f"%%kernels -t h100 {flags}\n{CELL}")
    estimate = trace.estimate
    # Large float32 products were measured at about 52 TFLOP/s on this card.
    assert estimate.kernels[0] == pytest.approx(2 * 8192 * 4096**2 / 52e12, rel=0.1)
    assert len(estimate.kernels) == len(trace.kernels) and all(estimate.kernels)
    assert sum(estimate.kernels) == pytest.approx(estimate.seconds)
    assert sum(estimate.lines.values()) == pytest.approx(estimate.seconds)
    assert list(estimate.lines) == [2, 3] and estimate.lines[2] > 20 * estimate.lines[3]
    assert estimate.low < estimate.seconds < estimate.high < math.inf
    assert (estimate.bound, estimate.gaps, estimate.fits) == ("arithmetic", (), True)


def test_time_by_module_counts_each_call_of_a_graph_and_its_backward_pass(torch_nb):
    torch_nb("""
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(4096, 4096, False), nn.Linear(4096, 1024, False))
            x = torch.empty(8192, 4096, requires_grad=True)
    """)
    once = torch_nb("%%kernels -t a100\nmodel(x).sum()").estimate
    assert once.modules["model[0]"] == pytest.approx(4 * once.modules["model[1]"], rel=0.1)
    trace = torch_nb("%%kernels -t a100\nfor _ in range(2):\n    model(x).sum().backward()")
    assert trace.estimate.modules["model"] == pytest.approx(6 * once.modules["model"], rel=0.1)
    assert all(trace.estimate.kernels)


@pytest.mark.torch_release
def test_cuda_graphs_hide_the_cost_of_launching(torch_nb):
    torch_nb("""
        def chain(v):
            for _ in range(20): v = v @ w
            return v
        graphed = torch.compile(chain, mode="reduce-overhead")
        x = torch.ones(4, 4)
    """)
    plain = torch_nb("%%kernels -t h100\nchain(x)").estimate
    graphed = torch_nb("%%kernels -t h100\ngraphed(x)").estimate
    assert plain.bound == "launches" and graphed.seconds < 0.6 * plain.seconds
    assert "CUDA graphs" in graphed.basis


@pytest.mark.parametrize(
    ("flags", "cell", "gap", "fits"),
    [
        ("", "torch.linalg.eigh(w)", "eigh", True),
        ("--eager", "x[x > 2].sum()", "depends on data", None),
        ("", "x.nonzero() + 1", "depend", None),
        ("", "y = big.sum()\nbig * y.item() if y > 0 else big", "doesn't reach", None),
    ],
)
def test_a_gap_gives_a_lower_bound_that_says_so(torch_nb, flags, cell, gap, fits):
    torch_nb("big = torch.empty(64, 64, device='meta')")
    trace = torch_nb(f"%%kernels -t h100 {flags}\n{cell}")
    estimate = trace.estimate
    assert "lower bound" in estimate.basis and gap in estimate.basis
    assert (estimate.high, estimate.fits) == (math.inf, fits)
    first, second = trace_text(trace).split("\n")[:2]
    assert "at least" in first and "about" not in first and gap in second


@pytest.mark.jax_release
def test_jax_has_a_lower_bound_where_xla_cannot_compile(jax_nb):
    jax_nb("x, w = jnp.zeros((2048, 2048)), jnp.zeros((2048, 2048))")
    trace = jax_nb("%%kernels -t mi300x -t h100\nh = jnp.tanh(x @ w)\nh @ w")
    estimate = trace.estimate
    assert "XLA's kernels aren't known" in estimate.basis and estimate.high == math.inf
    assert estimate.lines[2] > estimate.lines[3] > 2 * 2048**3 / 654e12  # at the peak for TF32
    assert (estimate.peak_bytes, estimate.fits) == (3 * 2**24, None)
    on_h100 = trace.on("h100").estimate
    if needs.has_plugin():
        assert not on_h100.gaps and on_h100.fits and on_h100.peak_bytes >= 4 * 2**24
        assert sum(on_h100.kernels) == pytest.approx(on_h100.seconds)
    else:
        assert on_h100.gaps


def test_the_answer_comes_first_in_text_and_in_the_static_view(torch_nb):
    torch_nb(LARGE)
    trace = torch_nb(f"%%kernels -t h100 -t l4\n{CELL}")
    first, second, note = trace_text(trace).split("\n")[:3]
    time = r"about [\d.]+ ms \([\d.]+ to [\d.]+\), bound by arithmetic"
    assert re.fullmatch(rf"h100  2 launches · {time} *· 320 MiB of 79\.\d GiB", first)
    assert re.fullmatch(rf"l4    2 launches · {time} *· 320 MiB of 22(\.\d)? GiB", second)
    assert "estimates" in note
    page = static_html(trace)
    assert page.index("2 launches") < page.index("torch for h100") and "<th>l4</th>" in page
    assert "MB go from mm to" in page and "library call" in trace_text(trace)


def test_the_dearest_kernel_is_not_the_one_that_waits_for_the_host(torch_nb):
    torch_nb("bit, square = torch.ones(4), torch.ones(512, 512)")
    trace = torch_nb("%%kernels -t h100 --eager\nbit.sin(), square @ square")
    estimate = trace.estimate
    assert estimate.running[0] < estimate.kernels[0] and estimate.running[0] < estimate.running[1]
    assert sum(estimate.running) + estimate.waiting == pytest.approx(estimate.seconds)
    assert re.search(r"waits about .* for the host.\n.*\n1  mm .*\n0  sin ", trace_text(trace))


def test_irdiff_gives_the_change_in_time_and_memory(torch_nb, capsys):
    torch_nb(LARGE)
    torch_nb(f"%%kernels -t h100 -o a\n{CELL}")
    torch_nb(f"%%kernels -t h100 -o b\n{CELL.replace('x @', 'x[:4096] @')}")
    diff = torch_nb("%irdiff a b --text")
    assert diff.estimated_seconds == pytest.approx(-torch_nb["a"].estimate.seconds / 2, rel=0.1)
    assert diff.estimated_peak_bytes == -(4096 * 4096 + 4096) * 4
    shown = capsys.readouterr().out
    assert re.search(r"Time, estimated .*ms → .*ms +-", shown)
    assert re.search(r"Memory, estimated +320 MiB → 256 MiB +-64 MiB \(-20%\)", shown)


@pytest.mark.parametrize("cell", ["(x @ w).softmax(1)", "torch.linalg.eigh(w)[0].softmax(0)"])
def test_an_estimate_boundaries_and_passes_are_saved(torch_nb, tmp_path, cell):
    torch_nb(LARGE)
    trace = torch_nb(f"%%kernels -t h100\n{cell}")
    trace.save(tmp_path / "first.json")
    with pytest.raises(kernelext.Unavailable, match=r"evaluate t.on\('h100'\).passes"):
        kernelext.load(tmp_path / "first.json").passes  # noqa: B018
    last = trace.passes[list(trace.passes)[-1]]
    trace.save(tmp_path / "t.json")
    loaded = kernelext.load(tmp_path / "t.json")
    assert loaded.estimate == trace.estimate and loaded.findings == trace.findings
    assert loaded.boundaries == trace.boundaries and loaded.boundaries
    assert loaded.boundaries[0].producer is loaded.kernels[0]
    assert list(loaded.passes) == list(trace.passes) and loaded.passes[last.name] == last
    assert last.before


@pytest.mark.torch_release
def test_a_cells_tf32_setting_counts_and_does_not_outlast_it(torch_nb):
    torch_nb(
        "net = nn.Conv2d(256, 256, 1, device='meta')\nx = torch.empty(64, 256, 64, 64, device='meta')"
    )
    cell = "%%kernels -t a100 --eager\n{}\nnet(x)"
    usual = torch_nb(cell.format("")).estimate.seconds
    assert torch_nb(cell.format("torch.backends.cudnn.allow_tf32 = False")).estimate.seconds > usual
    assert torch_nb("torch.backends.cudnn.allow_tf32")
    assert torch_nb(cell.format("")).estimate.seconds == usual


@pytest.mark.parametrize(
    "call",
    [
        "x.new_zeros(4)",
        "x.take(few)",
        "F.embedding_bag(few[None], x)",
        "F.interpolate(x[None, None], 8)",
    ],
)
def test_an_operator_is_not_charged_for_what_it_barely_touches(torch_nb, call):
    torch_nb("x, few = torch.empty(2**16, 4096, device='meta'), torch.zeros(16, dtype=torch.long)")
    assert torch_nb(f"%kernels -t h100 --eager {call}").estimate.seconds < 50e-6  # all takes 350 µs


@pytest.mark.torch_release
def test_a_long_compiled_scan_uses_the_whole_card(torch_nb):
    torch_nb("x = torch.empty(2**28, device='meta')")
    assert 1 < torch_nb("%kernels -t h100 x.cumsum(0)").estimate.seconds / (2**31 / 3352e9) < 3


@pytest.mark.models
def test_a_mixture_of_experts_has_no_gap(torch_nb):
    torch_nb("""
        import transformers
        with torch.device("meta"):
            config = transformers.MixtralConfig(num_hidden_layers=1, use_cache=False)
            moe, ids = transformers.MixtralForCausalLM(config).bfloat16(), torch.zeros(2, 2048).long()
    """)
    trace = torch_nb("%kernels -t h100 --eager moe(ids.cuda(), labels=ids.cuda()).loss.backward()")
    assert not trace.estimate.gaps
    pairs = zip(trace.kernels, trace.estimate.kernels, strict=True)
    experts = [(k.flops * k.calls, seconds) for k, seconds in pairs if "grouped_mm" in k.name]
    flops, seconds = map(sum, zip(*experts, strict=True))
    assert flops == 6 * 3 * 4096 * 14336 * 2 * 4096  # each token meets two experts
    assert 0.5 < flops / seconds / 989e12 < 0.8


@pytest.mark.jax_release
@pytest.mark.skipif(not needs.has_plugin(), reason="needs JAX's CUDA plugin")
def test_a_scan_writes_one_slice_of_its_stack_on_each_trip(jax_nb):
    jax_nb(
        "x, w = jnp.zeros((2048, 1024), jnp.bfloat16), jnp.zeros((24, 1024, 1024), jnp.bfloat16)"
    )
    trace = jax_nb("%kernels -t h100 lax.scan(lambda c, each: (c @ each, c), x, w)")
    assert max(kernel.bytes_written for kernel in trace.kernels if kernel.runs == 24) == 2**22


@pytest.mark.jax_release
@pytest.mark.skipif(not needs.has_plugin(), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize(
    ("gib", "ending"),
    [
        (16, "16 of 22 GiB"),
        (17, "17 of 22 GiB: over JAX's 75% limit"),
        (21, "21 of 22 GiB: tight, over JAX's 75% limit"),
        (23, "23 of 22 GiB: doesn't fit"),
    ],
)
def test_the_answer_says_when_jax_would_not_take_enough_of_the_card(jax_nb, tmp_path, gib, ending):
    jax_nb(f"x = jax.ShapeDtypeStruct(({gib}, 2**27), 'float32')")  # half of the peak
    trace = jax_nb("%kernels -t l4 x * 2")
    trace.save(tmp_path / "trace.json")
    for each in (trace, kernelext.load(tmp_path / "trace.json")):
        answer, caveats = trace_text(each).splitlines()[:2]
        assert answer.endswith(ending)
        assert each.estimate.is_over_default == ("MEM_FRACTION" in caveats) == ("75%" in ending)


def test_an_update_that_is_no_output_is_a_gap(either_nb):
    cell = "%%kernels -t cpu {}\nw = w * 2 + x\nx + 1"
    (gap,) = either_nb(cell.format("")).estimate.gaps
    assert "`w`" in gap and "--returns" in gap
    assert not either_nb(cell.format("--returns w")).estimate.gaps
    assert not either_nb("%%kernels -t cpu\nw = w * 2\ny = w + 1\ny * x").estimate.gaps


@pytest.mark.parametrize(
    ("state", "again"),
    [
        ("state = (params, params)", "`state[0]`, which is `params` again"),
        ("state = [{'w': params['w']}]", "`state[0]['w']`, which is `params['w']` again"),
        ("state = [jax.eval_shape(lambda p: p, params)]", None),
        ("params = {'w': jnp.ones((8, 8))}; state = (params, params)", None),
    ],
)
def test_one_shape_for_several_arrays_gives_only_a_lower_bound(jax_nb, state, again):
    jax_nb(f"params = {{'w': jax.ShapeDtypeStruct((8, 8), 'float32')}}\n{state}")
    estimate = jax_nb("%kernels -t cpu params['w'] @ state[0]['w']").estimate
    assert [gap.partition(" (")[0] for gap in estimate.gaps] == [again] * bool(again)
    assert estimate.fits is (None if again else True)
