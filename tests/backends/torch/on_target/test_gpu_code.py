"""Code that was written for a GPU is traced unchanged, on a machine that has none."""

import re

import pytest
import torch
from reading import dtypes, names, printed

pytestmark = pytest.mark.torch_release


@pytest.mark.parametrize(
    ("target", "cell", "languages"),
    [
        ("h100", "L(z.cuda())", ["library"]),
        ("h100", "L.cuda()\nL(z).tanh()", ["library", "triton"]),
        ("mi300x", "z + torch.ones(256, device='cuda')", ["triton"]),
        ("metal", "z.to('mps') * 2", ["metal"]),
        ("metal", "z.cuda() + torch.ones(256, device='cuda:1')", ["metal"]),
        ("cpu", "z.cuda() * 2", ["cpp"]),
    ],
)
def test_any_gpu_that_the_cell_names_is_the_target(gpu_nb, target, cell, languages):
    trace = gpu_nb(f"%%kernels -t {target}\n{cell}")
    assert [kernel.language for kernel in trace.kernels] == languages
    assert trace.complete
    assert gpu_nb("L.weight.is_cpu and z.is_cpu")


@pytest.mark.parametrize("flags", ["", "--eager"])
def test_the_cell_sees_the_card(gpu_nb, flags, capsys):
    gpu_nb(f"""
        %%trace -t a100 -t h100 -t metal {flags}
        y = z * 2
        print(y.device, y.is_cuda, torch.cuda.is_available(), y.cpu().device)
        if y.is_cuda:
            print(torch.cuda.get_device_capability(), torch.cuda.get_device_properties(0).name)
        y
    """)
    assert printed(capsys) == "cuda:0 True True cpu\n(8, 0) NVIDIA A100\n"


def test_each_target_takes_its_own_branch(gpu_nb):
    trace = gpu_nb("""
        %%kernels -t a100 -t h100 -t cpu
        is_new = z.is_cuda and torch.cuda.get_device_capability() >= (9, 0)
        z.sin() if is_new else z.cos() if z.is_cuda else z.exp()
    """)
    assert [t.kernels[0].ops for t in (trace, *trace.beside)] == [("cos",), ("sin",), ("exp",)]


def test_a_device_variable_from_an_earlier_cell_names_the_target(gpu_nb):
    gpu_nb("device = 'cuda' if torch.cuda.is_available() else 'cpu'")
    trace = gpu_nb("%kernels -t h100 z.to(device) * 2")
    assert [kernel.language for kernel in trace.kernels] == ["triton"]


def test_autocast_has_the_cards_lists(gpu_nb):
    gpu_nb("norm = nn.LayerNorm(256)")
    trace = gpu_nb("%%kernels -t h100\nwith torch.autocast('cuda', bf16):\n    y = norm(L(z))")
    assert dtypes(trace, "addmm") == {"bfloat16"}
    assert trace.stages["fx"].terminals[-1].dtypes == ("float32",)
    assert trace.complete


def test_autocast_holds_across_a_graph_break_in_a_helper(gpu_nb):
    gpu_nb("def twice(v):\n    v = L(v)\n    print(end='')\n    return L(v.float())")
    trace = gpu_nb("%%kernels -t h100\nwith torch.autocast('cuda', bf16):\n    y = twice(z)")
    assert names(trace).count("addmm") + sum(k.calls - 1 for k in trace.kernels) == 2
    assert dtypes(trace, "addmm") == {"bfloat16"}


@pytest.mark.triton
def test_a_check_under_autocast_has_a_reference_with_the_cards_casts(gpu_nb):
    gpu_nb("small = nn.Linear(4, 4)")
    cell = "with torch.autocast('cuda', bf16):\n    y = small(w.cuda()).softmax(-1).pow(2).sum(-1)"
    (row,) = gpu_nb(f"%%check -t h100\n{cell}").rows
    assert (row.status, row.kernels_run > 0) == ("match", True)


def test_checkpointed_dropout_has_kernels_both_ways(gpu_nb):
    trace = gpu_nb("%kernels -t h100 --wrt z checkpoint(F.dropout, z, use_reentrant=False)")
    assert {k.backward for k in trace.kernels if k.language == "triton"} == {False, True}
    assert trace.complete


def test_flex_attention_has_kernels_both_ways(gpu_nb):
    gpu_nb("from torch.nn.attention.flex_attention import flex_attention")
    gpu_nb("q = torch.randn(1, 2, 128, 64, dtype=bf16)")
    trace = gpu_nb(
        "%kernels -t h100 --grad flex_attention(q, q, q, lambda s, b, h, i, j: s + i - j)"
    )
    assert [k.backward for k in trace.kernels if "tl.dot" in k.text] == [False, True]
    assert trace.flops >= 7 * 2 * 2 * 128 * 128 * 64  # two products forward, and five backward


def test_checkpointed_attention_stays_fused_and_takes_no_more_memory(gpu_nb):
    gpu_nb("q = torch.randn(2, 8, 1024, 64, dtype=bf16)")
    gpu_nb("def attend(q): return F.scaled_dot_product_attention(q, q, q, is_causal=True)")
    plain = gpu_nb("%kernels -t h100 --grad attend(q).sum()")
    trace = gpu_nb("%kernels -t h100 --grad checkpoint(attend, q, use_reentrant=False).sum()")
    assert [name for name in names(trace, backward=True) if "attention" in name][-2:] == [
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_cudnn_attention_backward",
    ]
    assert "bmm" not in names(trace)
    assert trace.costs.memory.peak <= 1.01 * plain.costs.memory.peak


CUSTOM = """
@torch.library.custom_op("on_target_tests::double", mutates_args=())
def double(v: torch.Tensor) -> torch.Tensor: return v * 2
double.register_fake(torch.empty_like)
double.register_autograd(lambda ctx, grad: grad * 2)

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return v**3
    @staticmethod
    def backward(ctx, grad): return grad * 3 * ctx.saved_tensors[0] ** 2

with torch.device("meta"):
    M, m = nn.Linear(256, 256, bias=False), torch.empty(64, 256)
"""


@pytest.mark.parametrize(
    ("cell", "kernel"),
    [
        ("checkpoint(lambda v: M(v).sin(), m, use_reentrant=False)", "cos"),
        ("double(M(m))", "on_target_tests.double"),
        ("Cube.apply(M(m))", "pow"),
    ],
)
def test_meta_tensors_give_the_kernels_that_real_ones_would(gpu_nb, cell, kernel):
    gpu_nb(CUSTOM)
    trace = gpu_nb(f"%kernels -t h100 --grad {cell}")
    assert any(kernel in name for name in names(trace))
    products = 3 if "checkpoint" in cell else 2
    assert trace.flops == pytest.approx(products * 2 * 64 * 256 * 256, rel=0.01)
    assert trace.complete


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        ("nn.RMSNorm(256)", "_fused_rms_norm_backward"),
        ("nn.LSTMCell(256, 8)", "_thnn_fused_lstm_cell"),
        ("nn.GRUCell(256, 8)", "_thnn_fused_gru_cell"),
    ],
)
def test_a_layer_has_the_cards_own_operator(gpu_nb, layer, operator):
    gpu_nb(f"layer = {layer}")
    for flags in ("", "--eager"):
        trace = gpu_nb(f"%kernels -t h100 --grad {flags} layer(z)")
        assert any(operator in name for name in names(trace)), flags


@pytest.mark.parametrize(
    ("target", "layer", "batch", "operator"),
    [
        ("h100", "nn.LSTM(4, 3, 2, batch_first=True, proj_size=2)", (2, 5, 4), "_cudnn_rnn"),
        ("h100", "nn.GRU(4, 3, bidirectional=True)", (5, 2, 4), "_cudnn_rnn"),
        ("mi300x", "nn.RNN(4, 3, bias=False)", (5, 2, 4), "miopen_rnn"),
        ("metal", "nn.LSTM(4, 3)", (5, 2, 4), "_lstm_mps"),
        ("h100", "nn.LSTMCell(4, 3)", (2, 4), "_thnn_fused_lstm_cell"),
        ("h100", "nn.GRUCell(4, 3)", (2, 4), "_thnn_fused_gru_cell"),
        ("h100", "nn.BatchNorm1d(4)", (2, 4, 5), "cudnn_batch_norm"),
        ("mi300x", "nn.BatchNorm1d(4)", (2, 4, 5), "miopen_batch_norm"),
        ("metal", "nn.Sequential(nn.Linear(4, 4), nn.MaxPool2d(2))", (2, 4, 4), "max_pool2d"),
    ],
)
def test_an_operator_that_only_the_device_has_gives_the_cpus_values(
    gpu_nb, target, layer, batch, operator, capsys
):
    gpu_nb(f"layer, v = {layer}, torch.randn{batch}")
    cell = """
out = torch.utils._pytree.tree_leaves(layer(v))
loss = sum((each * each.detach().exp()).sum() for each in out)
grads = torch.autograd.grad(loss, list(layer.parameters()))
print(loss.item(), *(grad.abs().sum().item() for grad in grads))
"""
    trace = gpu_nb(f"%%kernels -t {target} --eager{cell}")
    traced = [*map(float, printed(capsys).split())]
    gpu_nb(cell)
    assert traced == pytest.approx([*map(float, printed(capsys).split())], rel=1e-4, abs=1e-5)
    assert operator in names(trace)
    assert (trace.complete, trace.findings) == (True, ())


def test_a_recurrent_layer_is_listed_as_eager_work_among_compiled_kernels(gpu_nb):
    gpu_nb("lstm, s = nn.LSTM(256, 32, batch_first=True), torch.randn(3, 5, 256)")
    trace = gpu_nb("%%kernels -t h100\nout, _ = lstm.cuda()(s.cuda())\nout.sum().backward()")
    forward, backward = (k for k in trace.kernels if "_cudnn_rnn" in k.name)
    assert (forward.eager, forward.lines, backward.lines) == (True, (2,), (2,))
    assert (forward.flops, backward.flops) == (2 * 15 * 128 * 288, 4 * 15 * 128 * 288)
    assert trace.complete


def test_results_have_the_cards_strides(gpu_nb, capsys):
    gpu_nb("conv = nn.Conv2d(3, 8, 3); image = torch.ones(2, 8, 8, 3).permute(0, 3, 1, 2)")
    for flags in ("", "--eager"):
        gpu_nb(
            f"%trace -t h100 {flags} print(torch.linalg.svd(z)[2].stride(), conv(image).stride())"
        )
        # cuSOLVER gives V, whose transpose is by rows. cuDNN keeps channels last.
        assert printed(capsys) == "(256, 1) (288, 1, 48, 8)\n"


def test_written_out_float32_attention_isnt_fused_without_tf32(gpu_nb):
    gpu_nb("q = torch.randn(2, 8, 64, 64)")
    trace = gpu_nb("%kernels -t h100 (q @ q.transpose(-1, -2) / 8).softmax(-1) @ q")
    assert [k.name if k.language == "library" else "softmax" in k.name for k in trace.kernels] == [
        "bmm",
        True,
        "bmm",
    ]


def test_tensors_that_share_memory_still_do(gpu_nb, capsys):
    gpu_nb("rows = list(w.unbind()); bits = w.view(torch.int32)")
    gpu_nb("%%trace -t metal --eager\nrows[1].zero_()\nprint(w.sum().item(), bits[1, 1].item())")
    assert printed(capsys) == "6.0 0\n"
    assert torch.equal(gpu_nb["w"], torch.eye(4) * 2)


def test_a_dataset_and_its_sampler_stay_on_the_host(gpu_nb, capsys):
    gpu_nb(
        "from torch.utils import data; loader = data.DataLoader(data.TensorDataset(z), 32, True)"
    )
    trace = gpu_nb("%%kernels -t h100\n(b,) = next(iter(loader))\nprint(b.device)\nL(b.cuda())")
    assert printed(capsys) == "cpu\n"
    assert (names(trace)[-1], trace.launches) == ("addmm", 1)


def test_max_autotune_shows_the_templates_that_the_card_would_time(gpu_nb):
    gpu_nb("f = torch.compile(lambda v: L(v).relu(), mode='max-autotune')")
    trace = gpu_nb("%kernels -t h100 f(z)")
    (kernel,) = trace.kernels
    assert "tl.dot" in kernel.text and "relu" in kernel.ops
    first, *others = kernel.choices
    assert f"BLOCK_M : tl.constexpr = {re.search(r'BLOCK_M=([0-9]+)', first)[1]}" in kernel.text
    assert len(set(others)) > 10 and any("a library call" in each for each in others)
    assert f"times {len(kernel.choices)} candidates" in kernel.notes[0] and not trace.findings
    assert "max_autotune" in trace.on("metal").findings[-1].message


def test_a_product_that_may_be_padded_has_a_note(torch_nb):
    torch_nb("a, odd, even = torch.ones(64, 33), torch.ones(33, 64), torch.ones(64, 64)")
    trace = torch_nb("%kernels -t h100 a @ odd @ even")
    assert [["pads" in note for note in k.notes] for k in trace.kernels] == [[True], []]
    assert all(trace.estimate.kernels)
    assert not trace.findings


@pytest.mark.parametrize("target", [pytest.param("h100", marks=pytest.mark.triton), "metal"])
def test_a_dynamic_axis_is_symbolic_with_figures_for_its_present_size(gpu_nb, target):
    fixed, trace = (gpu_nb(f"%kernels -t {target} {f} L(z).sin()") for f in ("", "--dynamic z:0"))
    assert "Sym(s" in trace.stages["fx"].text
    assert fixed.kernels[-1].text != trace.kernels[-1].text
    assert (trace.flops, trace.kernels[-1].launch.grid) == (
        fixed.flops,
        fixed.kernels[-1].launch.grid,
    )


def test_an_exported_program_is_traced_like_any_function(gpu_nb):
    gpu_nb("net = nn.Sequential(L, nn.GELU()); program = torch.export.export(net, (z,)).module()")
    trace, direct = (gpu_nb(f"%%kernels -t h100\n{name}(z.cuda())") for name in ("program", "net"))
    assert [(k.ops, k.lines) for k in trace.kernels] == [(k.ops, (2,)) for k in direct.kernels]
    assert trace.complete


def test_cond_has_a_backward_pass_on_the_target(gpu_nb):
    cell = "torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))"
    trace = gpu_nb(f"%kernels -t h100 --grad {cell}")
    assert {op for k in trace.kernels if k.backward for op in k.ops} >= {"cos", "sin"}
