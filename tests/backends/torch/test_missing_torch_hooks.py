"""A release of torch that has lost a private name loses only what needs that name."""

import pytest
import torch

import kernelext
from kernelext.backends.torch import hooks
from kernelext.worker import helper

pytestmark = pytest.mark.torch_release
RELEASES = (f"torch {torch.__version__}", "tested with torch 2.11 to 2.16")
CELL = "y = x.sin()\ny * 2"


def lost(result):
    return [finding.message for finding in result.findings if finding.kind == "missing_hook"]


@pytest.fixture
def delete_in_helper():
    deleted = []

    def run(code):
        helper.call("builtins:exec", f"import sys, unittest.mock; {code}", {})
        helper._results.clear()

    def delete(module, name):
        target = f"{module}.{name}"
        run(f"sys.deleted = unittest.mock.patch({target!r}); sys.deleted.start()")
        deleted.append(target)
        run(f"import {module}; del {target}")

    yield delete
    if deleted:
        run("sys.deleted.stop()")


@pytest.mark.parametrize("magic", ["fx", "kernels -t cpu", "run_on cpu", "check -t cpu", "bench"])
def test_a_required_hook_gives_an_error_that_names_the_releases(torch_nb, monkeypatch, magic):
    monkeypatch.delattr("torch._dynamo.convert_frame.has_tensor_in_frame")
    if magic == "bench":  # eager is still timed
        result = torch_nb(f"%%bench --text\n{CELL}")
        assert [row.mode for row in result.rows] == ["eager"]
        (message,) = (finding.message for finding in result.findings if finding.kind != "noise")
    else:
        with pytest.raises(kernelext.Unavailable) as error:
            torch_nb(f"%%{magic}\n{CELL}")
        message = str(error.value)
    assert all(part in message for part in (*RELEASES, "has_tensor_in_frame"))
    assert "y" not in torch_nb.names


def test_what_needs_no_dynamo_still_works_without_that_hook(torch_nb, monkeypatch):
    monkeypatch.delattr("torch._dynamo.convert_frame.has_tensor_in_frame")
    assert torch.equal(torch_nb(f"%%run_on cpu --eager\n{CELL}"), torch_nb["x"].sin() * 2)
    assert torch_nb("%sparse --text w.to_sparse()").nnz == 4
    assert torch_nb("%lazy --text x.cos()").stages["lazy"].nodes


def test_an_optional_hook_costs_a_finding_and_the_rest_is_still_put_back(torch_nb, monkeypatch):
    assert not lost(torch_nb(f"%%fx --text\n{CELL}"))
    monkeypatch.delattr(torch.cuda, "_lazy_seed_tracker")
    state = torch.get_rng_state()
    trace = torch_nb("%%fx --text\nx.add_(torch.rand(4))\nprint()\nx * 2")
    (message,) = lost(trace)
    assert all(part in message for part in (*RELEASES, "_lazy_seed_tracker", "seed"))
    assert "add_" in [node.op for node in trace.stages["fx"].nodes]
    assert torch_nb["x"].tolist() == [1, 2, 3, 4] and torch.equal(torch.get_rng_state(), state)


def test_without_a_line_linking_hook_kernels_link_as_a_whole(torch_nb, delete_in_helper):
    (linked,) = (whole := torch_nb(f"%%kernels -t cpu --text\n{CELL}")).kernels
    assert linked.lines_for(2) and not lost(whole)
    delete_in_helper("torch._inductor.codegen.cpp", "CppKernel._gen_reduction_prefix")
    (kernel,) = (trace := torch_nb(f"%%kernels -t cpu --text\n{CELL}")).kernels
    assert (kernel.text, kernel.ops) == (linked.text, linked.ops)
    assert kernel.lines == (2, 3) and not kernel.links
    (message,) = lost(trace)
    assert all(part in message for part in (*RELEASES, "_gen_reduction_prefix", "line by line"))


def test_a_hook_of_one_target_costs_only_that_targets_kernels(torch_nb, delete_in_helper):
    delete_in_helper("torch._inductor.codegen.mps", "DTYPE_TO_METAL")
    trace = torch_nb(f"%%kernels -t cpu -t metal --text\n{CELL}")
    assert [kernel.language for kernel in trace.kernels] == ["cpp"] and not trace.findings
    (finding,) = trace.on("metal").findings
    assert all(part in finding.message for part in (*RELEASES, "Metal kernels can't be shown"))


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("torch._C._jit_get_schemas_for_operator", "aten.add"),
        ("torch._C._dispatch_get_all_op_names", ""),
        ("torch._C._AutoDispatchBelowAutograd", "torch.sin(x)"),
        ("torch._decomp.decomposition_table", "aten.add"),
        ("torch._library.custom_ops.CustomOpDef", "torch.sin(x)"),
        ("torch._library.simple_registry.singleton", "aten.add"),
    ],
)
def test_op_names_the_releases(torch_nb, monkeypatch, name, asked):
    monkeypatch.delattr(name)
    with pytest.raises(kernelext.Unavailable) as error:
        torch_nb(f"%op --text {asked}")
    assert all(part in str(error.value) for part in (*RELEASES, name))


def test_op_names_the_releases_from_the_helper_process(torch_nb, delete_in_helper):
    delete_in_helper("torch._inductor.lowering", "lowerings")
    with pytest.raises(kernelext.Unavailable) as error:
        _ = torch_nb("%op aten.add").inductor
    assert all(part in str(error.value) for part in (*RELEASES, "lowerings"))


@pytest.mark.parametrize("asked", ["sin", "jax.lax.sin", "jax.lax.sin_p", "jax.lax.sin(x)"])
def test_no_broken_torch_hook_affects_a_primitives_page(jax_nb, monkeypatch, asked):
    for hook in hooks.OPERATORS.hooks.values():
        monkeypatch.setitem(vars(hook), "path", ("gone",))
    assert " sin " in jax_nb(f"%op {asked}").stages["jaxpr"].text


@pytest.mark.parametrize("magic", ["trace", "run_on cpu", "check -t cpu", "recompiles"])
def test_no_broken_torch_hook_affects_a_jax_cell(jax_nb, monkeypatch, magic):
    import torch._dynamo  # noqa: F401 - so that %%recompiles would listen to it

    jax_nb("import torch\nbatch = {'labels': torch.ones(4), 'x': x}")
    for group in hooks.HOOKS.groups:
        for hook in group.hooks.values():
            monkeypatch.setitem(vars(hook), "path", ("gone",))
    jax_nb(f"%%{magic} --text -o result\njnp.sin(batch['x']) * len(batch['labels'])")
    assert not jax_nb["result"].findings
