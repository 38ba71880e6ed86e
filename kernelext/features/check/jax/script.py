"""This module writes a script that shows a mismatch with JAX alone, for a bug report."""

import io
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernelext.analysis.compare import Tolerance
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.features.check import report
from kernelext.features.check.jax.eager import Eager, to_array
from kernelext.model import CheckRow
from kernelext.targets.table import Target

_MAIN = """
data = np.load(io.BytesIO(base64.b64decode(DATA)))
client = jax.extend.backend.get_backend(sys.argv[1] if sys.argv[1:] else {platform!r})
device = client.local_devices()[0]
options = jax.extend.backend.get_compile_options(1, 1)
executable = client.compile_and_load(STABLEHLO, [device], options)
with jax.enable_x64(True):
    inputs = [
        jax.device_put(data[f"input{{at}}"].astype(jax.numpy.dtype(dtype)), device)
        for at, dtype in enumerate({dtypes!r})
    ]
for at, got in enumerate(executable.execute(inputs)):
    expected = data[f"expected{{at}}"]  # from one primitive at a time, on the CPU
    np.testing.assert_allclose(np.asarray(got, expected.dtype), expected, {rtol!r}, {atol!r})
print("It matches on", device)
"""


def write(
    program: AbstractProgram,
    arguments: list[Any],
    eager: Eager,
    row: CheckRow,
    target: Target,
    given: Tolerance,
) -> str:
    platform = {"rocm": "rocm", "metal": jax.default_backend()}.get(target.kind, target.kind)
    traced = program.trace(program.jaxpr, arguments, keep_unused=True)
    lowered = traced.lower(lowering_platforms=(platform,))
    inputs, outputs = list(map(to_array, arguments)), list(map(to_array, eager.values))
    # There is no eager run of StableHLO, so the script needs the real values, whatever their size.
    arrays: dict[str, Any] = {f"input{at}": each.values for at, each in enumerate(inputs)}
    arrays |= {f"expected{at}": each.values for at, each in enumerate(outputs)}
    np.savez(file := io.BytesIO(), **arrays)
    main = _MAIN.format(
        platform=platform,
        dtypes=[jnp.dtype(each.dtype).name for each in inputs],
        **report.tolerances(row, (each.dtype for each in outputs), given),
    )
    text = lowered.as_text().replace("\\", "\\\\").replace("'", "\\'")
    return (
        f"{report.heading(f'jax {jax.__version__}', target, row)}\n"
        "import base64, io, sys\n\nimport jax\nimport jax.extend\nimport numpy as np\n\n"
        f"STABLEHLO = '''\n{text}'''\n{report.data(file.getvalue())}{main}"
    )
