"""Small Flax and Equinox training steps and a Diffrax solve, through each magic."""

import pytest
import real_programs
from features.bench.brevity import brief  # noqa: F401
from real_programs import DIFFRAX, EQUINOX, FLAX

from kernelext import Unavailable

pytestmark = [pytest.mark.models, pytest.mark.jax_release]

PROGRAMS = {"flax": FLAX, "equinox": EQUINOX, "diffrax": DIFFRAX}
# An input and an output of each.
LABELS = {
    "flax": ("model.conv.kernel", "new model.conv.kernel"),
    "equinox": ("model.mlp.layers[0].weight", "opt_state[1][0].mu.mlp.layers[0].weight"),
    "diffrax": ("rates", "solution.ys"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_inspecting_running_and_timing(nb, name):
    program = PROGRAMS[name]
    nb(f"full = False{program.setup}{program.cell}{program.cell}")
    plain = program.values(nb.names)
    nb(program.setup)

    trace = nb(f"%%kernels -t cpu{program.cell}")
    ends = trace.stages["jaxpr"].terminals
    assert LABELS[name][0] in trace.inputs
    assert LABELS[name][1] in {end.name for end in ends if end.op == "output"}
    assert {node.lines for node in trace.stages["jaxpr"].nodes} == {(2,)}
    assert {kernel.backward for kernel in trace.kernels} == {False, True}
    assert {kernel.lines for kernel in trace.kernels} == {(2,)}
    assert trace.findings == ()
    assert trace.on("h100").stages["stablehlo"].lines_for(2)
    if name == "diffrax":
        with pytest.raises(Unavailable, match="EQX_ON_ERROR"):
            trace.on("metal").stages["stablehlo"]
    else:
        assert trace.on("metal").stages["stablehlo"].lines_for(2)
    bench = nb(f"%%bench -d cpu{program.cell}")
    assert [row.mode for row in bench.rows] == ["eager", "compiled"]
    assert bench.profile.kernels

    # Nothing so far has taken a step, and a plain step can follow ours.
    nb(f"%%run_on cpu{program.cell}")
    nb(program.cell)
    assert real_programs.error(program.values(nb.names), plain) < 1e-3
