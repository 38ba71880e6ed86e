"""The widgets' real messages agree with their Python types and with the generated TypeScript."""

import gzip
import json
import runpy
import subprocess
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import numpy as np
import pytest
import scipy.sparse
from made_up import make_trace, side_by_side

import kernelext
from kernelext.model import Node, Origin, Stage
from kernelext.views.messages import Reply, pack
from kernelext.views.refs.widget import opening
from kernelext.views.trace import payload

ROOT = Path(__file__).parents[2]
GENERATOR = runpy.run_path(str(ROOT / "scripts" / "generate_messages.py"))
TSC = ROOT / "widgets" / "node_modules" / ".bin" / "tsc"


def sent(message):
    return json.loads(gzip.decompress(pack(message)))


def answers(result, *requests):
    widget = result.widget()
    try:
        return [widget.compute(want, Reply("")) for want in requests]
    finally:
        widget.close()


def explorer_messages(nb):
    trace = nb("%%kernels\ny = jnp.tanh(w @ x)\njax.lax.fori_loop(0, 3, lambda i, y: y * 2, y)")
    paths = [[], ["kernels"], ["stages", "hlo"], ["kernel graph"], ["costs"]]
    asked = answers(trace, *([trace.target, *path] for path in paths))
    return [payload.trace_payload(trace), payload.trace_payload(side_by_side()), *asked]


def diff_messages(nb):
    cell = "%%trace\ny = x\nfor _ in range(30):\n    y = jnp.sin(y)\njnp.{}(y)"
    diff = kernelext.irdiff(*(nb(cell.format(op)) for op in ("exp", "tanh")))
    widget = diff.widget()
    widget.close()
    return [widget._opening(), *answers(diff, ["operation", 0, 10], [0])]


def op_messages(nb):
    paths = [[], ["sample"], ["stages", "vjp"]]
    return answers(nb("%op sin"), *(["op", "sin", *path] for path in paths))


def refs_messages(nb):
    refs = nb("%%refs\nr = jax.new_ref(jnp.zeros((20, 20)))\nr[3] += 1\nr[jnp.array([1, 1]), 0]")
    return [opening(refs), *answers(refs, ["frame", 1, 5, 5], ["ahead", 0, 1])]


def sparse_messages(nb):
    buffers = np.array([1.0, 0, np.inf]), np.array([2, 2, 0]), np.array([0, 2, 3])
    layout = kernelext.sparse(scipy.sparse.csr_array(buffers, shape=(2, 3)), formats=True)
    return answers(layout, [], ["tile", 0, 0, 2, 0, 3], ["slots", 0], ["pointers", 0])


@pytest.fixture(
    params=[
        (".", explorer_messages),
        ("diff", diff_messages),
        ("op", op_messages),
        ("refs", refs_messages),
        ("sparse", sparse_messages),
    ],
    ids=lambda param: param[1].__name__,
)
def real(request, jax_nb):
    """Return a widget's folder under widgets/src, and messages of each kind that it is sent."""
    folder, make = request.param
    return folder, [one for m in make(jax_nb) for one in (m if isinstance(m, list) else [m])]


def conforms(value, hint):
    """Check a value to any depth. msgspec can't, as it refuses a union of several Structs."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Literal:
        return value in arguments
    if origin in (Union, UnionType):
        return any(conforms(value, each) for each in arguments)
    if not isinstance(value, origin or (int | float if hint is float else hint)):
        return False
    if origin is None:
        return all(conforms(getattr(value, k), each) for k, each in get_type_hints(hint).items())
    if isinstance(value, dict):
        return all(conforms(item, tuple[arguments]) for item in value.items())
    if origin is list or arguments[-1] is ...:
        return all(conforms(item, arguments[0]) for item in value)
    return len(value) == len(arguments) and all(map(conforms, value, arguments))


def test_the_typescript_is_not_stale():
    stale = [
        str(path.relative_to(ROOT))
        for path, text in GENERATOR["generated"]().items()
        if path.read_text("utf-8") != text
    ]
    assert not stale, (
        f"{', '.join(stale)} differ from the Python types. Run: {GENERATOR['COMMAND']}"
    )


def test_real_messages_have_their_python_types(real):
    for message in real[1]:
        for name, hint in get_type_hints(type(message)).items():
            assert conforms(getattr(message, name), hint), f"{type(message).__name__}.{name}"


def test_a_wrong_value_is_noticed_deep_inside_a_message():
    message = payload.trace_payload(side_by_side())
    message.columns[1].kernels[0].folds = [(1, "2")]
    assert not conforms(message, type(message))


@pytest.mark.skipif(not TSC.exists(), reason="needs `npm ci` in widgets/")
def test_real_messages_have_their_typescript_types(real, tmp_path):
    folder, messages = real
    lines = [f'import type * as messages from "{ROOT / "widgets/src" / folder}/messages";']
    for at, message in enumerate(messages):
        lines += [f"const m{at}: messages.{type(message).__name__} = {json.dumps(sent(message))};"]
    (tmp_path / "sent.ts").write_text("\n".join(lines))
    command = [TSC, "--strict", "--noEmit", "sent.ts"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_node_is_sent_without_its_empty_fields():
    nodes = Node(0, "sin", origins=(Origin(7, ()),)), Node(1, "add", flops=None, runs=3)
    assert sent(payload.stage_payload(Stage("jaxpr", "jaxpr", "", {}, nodes)))["nodes"] == [
        {"id": 0, "op": "sin", "origins": [7]},
        {"id": 1, "op": "add", "runs": 3},
    ]


def test_text_that_is_not_unicode_is_still_sent():
    trace = make_trace(note="caf\udce9.py")  # as Python reads a Latin-1 file name
    assert sent(payload.trace_payload(trace))["columns"][0]["findings"][0]["message"][3] == "\udce9"
