"""The notebook: its cells, the edits between them, and the faults that befall it."""

import contextlib
import os
import random
import signal
from typing import NamedTuple

SETUP = """
import gc, weakref
import jax, jax.numpy as jnp, numpy as np, scipy.sparse, torch
from soak import probes
%load_ext kernelext
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
w, params, ref = torch.eye(8), {"w": jnp.eye(8)}, jax.new_ref(jnp.zeros(8))
replaced = []

class Momentum:  # torch.optim would import Dynamo, which is left for a magic to do
    state = {p: {"buffer": torch.zeros_like(p)} for p in model.parameters()}
    def step(self):
        for p, state in self.state.items():
            p.data.sub_(state["buffer"].mul_(0.9).add_(p.grad), alpha=0.01)
opt = Momentum()
model(torch.randn(4, 8)).square().sum().backward()

def branchy(a):
    b = act(a)
    return b * 2 if b.sum() > -1e9 else b

def step():
    act(model(x)).sum().backward()
    opt.step()
"""
EDITS = {
    "op": "def act(a): return torch.{op}(a)\njact = jax.jit(lambda a: jax.lax.{op}(a))",
    "rows": "rows = {rows}; x = torch.randn(rows, 8); u = jnp.asarray(x.numpy().copy())",
    "scale": "replaced += weakref.ref(w), weakref.ref(params['w'])\n"
    "w = torch.randn(8, 8); params['w'] = jnp.asarray(w.numpy().copy())",
}


class Magic(NamedTuple):
    cell: str
    current: str  # an expression that holds unless the result is stale
    uses_helper: bool = False


_T, _J = "act(x @ w) * {scale}", "jact(u @ params['w']) * {scale}"
_SHOWS = "probes.shows(r.stages['%s'], '{op}', {rows})"
_FX, _JAXPR, _KERNELS = _SHOWS % "fx", _SHOWS % "jaxpr", " and probes.computes(r, '{op}')"
_WHOLE = " and probes.compiled(r)"
MAGICS = {
    "fx": Magic("%%fx -o r\nbranchy(x @ w) * {scale}", _FX + _WHOLE),
    "fx, a training step": Magic("%%fx -o r\nstep()", _FX),
    "jaxpr": Magic(f"%%jaxpr -o r\nref[0] += 1\n{_J}", _JAXPR),
    "trace --vmap": Magic("%%trace -o r --vmap u\njact(u * {scale})", _JAXPR),
    "kernels, torch": Magic(f"%%kernels -o r -t metal -t cpu\n{_T}", _FX + _KERNELS, True),
    "kernels, jax": Magic(f"%%kernels -o r -t cpu\n{_J}", _JAXPR + _KERNELS),
    "run_on, torch": Magic(
        "%%run_on cpu -o r\nout = branchy(x @ w)", f"probes.close(out, branchy(x @ w)){_WHOLE}"
    ),
    "run_on, jax": Magic(f"%%run_on cpu -o r\nout = {_J}", f"probes.close(out, {_J})"),
    "check, torch": Magic(f"%%check -o r -t cpu -t metal\n{_T}", "r.ok and len(r.findings) == 0", True),
    "check, jax": Magic(f"%%check -o r\n{_J}", "r.ok"),
    "bench, torch": Magic(f"%%bench -o r\n{_T}", f"probes.computes(r.trace, '{{op}}'){_WHOLE}", True),
    "bench, jax": Magic(f"%%bench -o r\n{_J}", "probes.computes(r.trace, '{op}')"),
    "lazy": Magic(f"%%lazy -o r\n{_T}", "'{op}' in r.stages['lazy'].text"),
    "refs": Magic(
        "%%refs -o r\nref[...] = jact(u)[-1]", "probes.close(r.events[0].after, jact(u)[-1])"
    ),
    "recompiles": Magic(
        "%%recompiles -o r\nout = jact(u[:2]), jact(u[:3])", "probes.close(out[1], jact(u)[:3])"
    ),
    "metal": Magic(
        "%%metal -o r\nkernel void scaled(device float* a, uint i [[thread_position_in_grid]])\n"
        "{{ a[i] *= {scale}; }}",
        "(scaled(out := torch.ones(2)), out.tolist())[1] == [{scale}] * 2",
        True,
    ),
    "sparse": Magic("%sparse -o r scipy.sparse.csr_array(x.numpy())", "r.shape == ({rows}, 8)"),
    "op, torch": Magic("%op -o r torch.{op}(x)", "'{op}' in r.name", True),
    "op, jax": Magic("%op -o r jax.lax.{op}(u)", "r.name == '{op}'"),
    "irdiff": Magic(
        f"before = %jaxpr u @ params['w']\nout = %jaxpr {_J}\n%irdiff -o r before out",
        "'{op}' in [each.op for each in r.added]",
    ),
    "dashboard": Magic("%dashboard -o r", "len(r.entries) <= 100"),
    "devices": Magic("%devices -o r", "'cpu' in repr(r)"),
}  # fmt: skip


class Day:
    """Whatever goes wrong is added to `failures`."""

    def __init__(self, kernel, seed, ever_new_shapes=False):
        self.kernel, self.random, self.failures = kernel, random.Random(seed), []
        self.values, self.seconds = {"op": "sin", "rows": 4, "scale": 2}, {}
        self.seed, self.ever_new_shapes = seed, ever_new_shapes
        kernel(SETUP)
        for code in EDITS.values():
            kernel(code.format(**self.values))

    def edit(self, what=None):
        """The helper function, the shape or the weights. A cell's text changes with the weights."""
        what = what or self.random.choice([*EDITS])
        if what == "op":
            others = sorted({"sin", "cos", "tanh", "erf"} - {self.values["op"]})
            self.values["op"] = self.random.choice(others)
        elif what == "rows" and not self.ever_new_shapes:
            self.values["rows"] = self.random.choice(
                sorted({*range(4, 10)} - {self.values["rows"]})
            )
        else:
            self.values[what] += 1
        self.kernel(EDITS[what].format(**self.values))

    def works(self, name, when=""):
        """Run a magic, and see that its result is the present notebook's."""
        self.kernel("r = out = None")
        outcome = self._run(name)
        self.seconds[name] = outcome.seconds
        if outcome.error or "Traceback" in outcome.stderr:
            self._fail(name, f"{when} fails: {outcome.error}\n{outcome.traceback}{outcome.stderr}")
        elif not self.kernel.value(MAGICS[name].current.format(**self.values)):
            self._fail(name, f"{when} is wrong for {self.values}: {self.kernel.value('repr(r)')}")

    def interrupt(self, name, after=None):
        """By default at a random moment of as long as it last took."""
        after = self.random.uniform(0, self.seconds[name]) if after is None else after
        outcome = self._undergoes(name, "an interrupt", self.kernel.interrupt, after)
        if outcome.error and not outcome.error.startswith("KeyboardInterrupt"):
            self._fail(name, f"turns an interrupt into {outcome.error}\n{outcome.traceback}")
        return outcome

    def kill_helper(self, name):
        pid = self.kernel.value("probes.helper.pid")

        def kill():
            with contextlib.suppress(ProcessLookupError):  # it may have been retired
                os.kill(pid, signal.SIGKILL)

        after = self.random.uniform(0, self.seconds[name])
        return self.copes(name, "the helper's death", kill, after)

    def copes(self, name, fault, disturb=None, after=0.0):
        """It may work, or refuse in a sentence."""
        outcome = self._undergoes(name, fault, disturb, after)
        if outcome.error and not outcome.error.startswith("Unavailable"):
            self._fail(name, f"turns {fault} into {outcome.error}\n{outcome.traceback}")
        return outcome

    @contextlib.contextmanager
    def small_files(self, size):
        """Stands in for a full disk, in the helper and its compilers."""
        self.kernel(f"probes.limit_files({size})")
        yield
        self.kernel("probes.limit_files(probes.resource.RLIM_INFINITY)")

    def usage(self):
        found = self.kernel.value("probes.usage()")
        return found | {
            "comms": len(self.kernel.comms),
            "temporary folders": len(self.kernel.leftovers()),
            "replaced weights alive": self.kernel.value("sum(r() is not None for r in replaced)"),
        }

    def _undergoes(self, name, fault, disturb, after):
        before = self.kernel.value("probes.state()")
        outcome = self._run(name, disturb, after)
        now = self.kernel.value("probes.state()")
        if changed := {key: now[key] for key in now if now[key] != before[key]}:
            self._fail(
                name, f"after {fault} at {after:.3f} s changes {changed}\n{outcome.traceback}"
            )
        return outcome

    def _run(self, name, *disturbance):
        return self.kernel.run(MAGICS[name].cell.format(**self.values), name, *disturbance)

    def _fail(self, name, what):
        self.failures.append(f"{name}: {what.strip()}")
