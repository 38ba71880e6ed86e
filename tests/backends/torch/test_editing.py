"""Generated kernels as cells: they are run, edited rightly and wrongly, and compared."""

import re

import pytest
from editable import PROGRAMS, spoiled

from kernelext.support.errors import Unavailable, UsageError

pytestmark = pytest.mark.torch_release
H100 = pytest.param("h100", marks=pytest.mark.triton)
NORM = """%%kernels -t {} -o t
v = x.pow(2).mean(-1, keepdim=True)
x * torch.rsqrt(v + 1e-6) * g;"""
POOL = "torch.max_pool2d(image, 3, 2, 1).sin().sum().backward()"
RSQRT = {"h100": "libdevice.rsqrt(", "metal": "metal::precise::rsqrt("}
DIVIDED = {"h100": "1 / tl.sqrt_rn(", "metal": "1 / metal::precise::sqrt("}


@pytest.fixture
def nb(nb):
    nb("import torch\nx, g = torch.randn(6, 512), torch.randn(512)")
    return nb


def only_kernel(nb, cell):
    nb(cell)
    [kernel] = [each for each in nb["t"].kernels if each.is_editable]
    return kernel


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


def passes_until_spoiled(nb, source, check):
    nb(source)
    nb(check)
    nb(spoiled(source))
    with pytest.raises(AssertionError, match="is wrong"):
        nb(check)


def changed(diff):
    pairs = [pair for pair in diff.text.lines if pair.status != "same"]
    return [tuple(line and line.text.strip() for line in pair[:2]) for pair in pairs]


@pytest.mark.parametrize("target", [H100, "metal"])
def test_a_right_edit_passes_and_a_wrong_one_fails(nb, target, capsys):
    source, check = only_kernel(nb, NORM.format(target)).cells()
    assert "triton_heuristics" not in source
    nb("device = in_ptr0 = out_ptr1 = mean = grid = aten = fill = 'mine'")
    mine, state = dict(nb.names), nb["torch"].get_rng_state()
    nb(edited(source, RSQRT[target], DIVIDED[target]))
    nb(check)
    assert "matches the operations that it stands for, on" in capsys.readouterr().out
    assert all(nb[name] is value for name, value in mine.items() if name[0] != "_")
    assert nb["torch"].get_rng_state().equal(state)
    nb(edited(source, "512.0", "511.0"))  # which is wrong by a thousandth
    with pytest.raises(AssertionError, match=r"out_ptr\d.* is wrong"):
        nb(check)


@pytest.mark.triton
def test_an_edit_must_be_right_for_every_candidate_and_write_every_element(nb):
    source, check = only_kernel(nb, "%%kernels -t h100 -o t\nx.sin();").cells()
    config = 'triton.Config({{"XBLOCK": {}}}),'.format
    tuned = edited(source, "    ],", f"{config(64)}][-1:],")
    fixed = edited(tuned, "tl.arange(0, XBLOCK)", "tl.arange(0, 64)")
    nb(fixed)
    nb(check)
    nb(edited(fixed, "][-1:]", f"{config(128)}][-2:]"))
    with pytest.raises(AssertionError, match=r"(?s)'XBLOCK': 128.*1536 / 3072"):
        nb(check)


@pytest.mark.triton
def test_irdiff_shows_an_edit_in_the_source_and_in_the_instructions(nb, capsys):
    source, check = only_kernel(nb, NORM.format("h100")).cells()
    for name, text in ("before", source), ("after", edited(source, "libdevice.rsqrt", "tl.exp2")):
        nb(text)
        nb(f"%%kernels -t h100 -o {name}\n{check};")
    [kernel] = nb["after"].kernels
    assert "MUFU.EX2" in kernel.stages["sass"].text
    assert not nb("%irdiff t before").changed_kernels
    for pair in "before after", "t after":
        [(old, new)] = changed(nb(f"%irdiff {pair}"))
        assert "rsqrt(" in old
        assert new == old.replace("libdevice.rsqrt", "tl.exp2")
    for stage, gone, come in ("sass", "MUFU.RSQ", "MUFU.EX2"), ("ptx", "rsqrt.", "ex2."):
        diff = nb(f"%irdiff --stage {stage} before after")
        lines = changed(diff)
        assert any(gone in (old or "") for old, _ in lines)
        assert any(come in (new or "") for _, new in lines)
        assert len(lines) < len(diff.text.lines) / 4  # addresses and registers are no difference
    capsys.readouterr()
    nb("%irdiff --text --stage sass before after")
    shown = capsys.readouterr().out
    assert re.search(rf"Registers +(\d+ → )?{kernel.resources.registers} ", shown)
    assert "FLOPs" not in shown  # which aren't known of a hand-written kernel
    with pytest.raises(UsageError, match="no stage 'amdgcn'"):
        nb("%irdiff --stage amdgcn before after")


def test_irdiff_compares_metal_cells_with_each_other_and_with_the_trace(nb):
    source, _ = only_kernel(nb, NORM.format("metal")).cells()
    nb(edited(source, "%%metal", "%%metal -o before"))
    nb(edited(edited(source, "%%metal", "%%metal -o after"), "512.0;", "511.0;  // <img>"))
    assert not nb("%irdiff t before").changed_kernels
    for pair in "before after", "t after":
        diff = nb(f"%irdiff {pair}")
        [(old, new)] = changed(diff)
        assert (old[-6:], new[-6:]) == ("512.0;", "511.0;")
    nb("%%trace -o cpu\nx + 1;")
    with pytest.raises(UsageError, match="compares only with another"):
        nb("%irdiff cpu after")


@pytest.mark.triton
def test_kernels_of_a_training_step_pass_and_fail_when_spoiled(nb):
    """`benchmarks/editing.py` does this for every kernel of several models."""
    nb(PROGRAMS["GPT-2, AdamW"][0])
    nb("%%kernels -t h100 -o t\nmodel(ids, labels=ids).loss.backward();")
    cells = [kernel.cells() for kernel in nb["t"].kernels if kernel.language != "library"]
    assert len(cells) > 15
    assert all("stands for, on" in check for _, check in cells)
    for word in "random_rand(", "aten.embedding(", "tl.atomic_add(":
        passes_until_spoiled(nb, *next(pair for pair in cells if word in "".join(pair)))


@pytest.mark.parametrize(
    ("target", "cell"),
    [
        ("metal", "torch._foreach_addcdiv_([x], [x.sin()], [x.exp().sqrt()], 0.1)"),
        pytest.param("h100", "long.var()", marks=pytest.mark.triton),  # whose last store is a count
        pytest.param("h100", "long[None].log_softmax(1)", marks=pytest.mark.triton),
        pytest.param("h100", POOL, marks=pytest.mark.triton),  # whose offsets avoid the padding
    ],
    ids=["in place", "split variance", "split softmax", "pool"],
)
def test_kernels_whose_inputs_or_outputs_need_care(nb, target, cell):
    nb("long, image = torch.randn(40_000), torch.randn(1, 2, 8, 8, requires_grad=True)")
    nb(f"%%kernels -t {target} -o t\n{cell};")
    kernels = [kernel for kernel in nb["t"].kernels if kernel.language != "library"]
    assert kernels
    for kernel in kernels:
        # Older releases lower some of these to steps that no ATen operation stands for.
        assert "stands for, on" in kernel.cells()[1] or nb["torch"].__version__ < "2.16"
        passes_until_spoiled(nb, *kernel.cells())


@pytest.mark.triton
def test_a_kernel_with_no_reference_says_that_it_is_checked_against_a_copy(nb, capsys):
    cell = "%%kernels -t h100 -o t\ntorch.randint(0, 9, (50,));"
    source, check = only_kernel(nb, cell).cells()
    assert "can't be compared with ATen operations" in check
    passes_until_spoiled(nb, source, check)
    assert "matches its unedited copy" in capsys.readouterr().out


def test_a_library_call_has_no_cells(nb):
    nb("%%kernels -t h100 -o t\nx @ x.T;")
    with pytest.raises(Unavailable, match="`mm` can't be edited"):
        nb["t"].kernels[0].cells()


@pytest.mark.triton
def test_the_inputs_use_every_bit_and_reach_each_limit(nb):
    nb("packed, labels = torch.ones(6, 512, dtype=torch.int32), torch.ones(6, 512).long()")
    cell = "(packed >> 20 & 15) + torch.nn.functional.relu6(x) + (labels == 50) * g;"
    source, check = only_kernel(nb, f"%%kernels -t h100 -o t\n{cell}").cells()
    nb(source)
    nb(check)
    for old, new in [("20", "21"), ("6.0", "60.0"), ("50", "51")]:
        nb(re.sub(rf"(?<= ){old}\b", new, source))
        with pytest.raises(AssertionError, match="is wrong"):
            nb(check)
