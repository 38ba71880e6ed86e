"""Small versions of Hugging Face's models, through each magic."""

import pytest
import real_programs
from features.bench.brevity import brief  # noqa: F401
from real_programs import BERT, LLAMA, RESNET, WHISPER

pytestmark = pytest.mark.models

TARGETS = [
    ("cpu", "cpp"),
    ("metal", "metal"),
    pytest.param("h100", "triton", marks=pytest.mark.triton),
]
RUNNABLE = {"resnet": RESNET, "bert": BERT, "whisper": WHISPER}
# An input and an output of each.
LABELS = {
    "resnet": ("inputs['pixel_values']", "result.logits"),
    "bert": ("inputs['attention_mask']", "result.pooler_output"),
    "whisper": ("inputs['input_features']", "result.logits"),
    "llama": ("model.model.layers[0].mlp.up_proj.weight", "logits"),
}


@pytest.mark.parametrize(("target", "language"), TARGETS)
@pytest.mark.parametrize("name", LABELS)
def test_kernels(nb, name, target, language):
    program = RUNNABLE.get(name, LLAMA)
    nb(f"full = False{program.setup}")
    trace = nb(f"%%kernels -t {target}{program.cell}")
    assert {kernel.language for kernel in trace.kernels} == {language, "library"}
    assert {kernel.lines for kernel in trace.kernels} == {(3,)}
    assert {finding.kind for finding in trace.findings} <= {"approximate", "intermediate"}
    assert all(node.lines for node in trace.stages["fx"].nodes)
    assert set(LABELS[name]) < {end.name for end in trace.stages["fx"].terminals}
    assert not trace.costs.uncounted
    assert sum(k.flops * k.calls for k in trace.kernels) == pytest.approx(trace.flops, rel=0.02)


@pytest.mark.parametrize("name", RUNNABLE)
def test_running_and_timing(nb, name):
    program = RUNNABLE[name]
    nb(f"full = False{program.setup}{program.cell}")
    plain, kind = program.values(nb.names), type(nb.names.pop("outputs"))
    assert type(nb(f"%%run_on cpu -o run{program.cell}")) is kind
    assert real_programs.error(program.values(nb.names), plain) < 1e-4
    assert nb["run"].findings == ()
    bench = nb(f"%%bench -d cpu{program.cell}")
    assert [row.mode for row in bench.rows] == ["eager", "compiled"]
    assert len(bench.profile.kernels) == len(bench.trace.kernels)
