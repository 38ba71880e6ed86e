"""This module holds a jaxpr for XLA, with the tags that find its equations in XLA's output."""

import collections
import contextlib
import dataclasses
import inspect
import keyword
import re
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import PALLAS, ClosedJaxpr, Jaxpr
from kernelext.backends.jax.xla.fingerprint import contents, fingerprint
from kernelext.backends.jax.xla.placement import Placement, entered
from kernelext.model import Origin
from kernelext.support.errors import Unavailable
from kernelext.support.garbage import uncollected

EXPORTED = "call_exported"
TAG = re.compile(r"kx(\d+)x")


class Tags:
    """Tags gives each equation a number, which travels through XLA in the operation's name scope.

    XLA joins the scopes of a call and its callee, so a body that several calls share is still told
    apart by its path of tags.
    """

    def __init__(self) -> None:
        self.occurrences: dict[int, list[Origin]] = collections.defaultdict(list)
        self.backward: set[int] = set()  # ids of origins
        self._numbers: dict[int, int] = {}
        self.paths: dict[tuple[int, ...], Origin] = {}
        self.runs: dict[int, int | None] = {}  # by an origin's id, the trips of the loops around it

    def of(self, eqn: Any) -> int:
        return self._numbers.setdefault(id(eqn), len(self._numbers))

    def share(self, eqn: Any, twin: Any) -> None:
        """Give a copy of an equation the same tag."""
        self._numbers[id(twin)] = self.of(eqn)

    def record(self, path: tuple[int, ...], origin: Origin, backward: bool) -> None:
        self.paths[path] = origin
        self.occurrences[path[-1]].append(origin)
        if backward:
            self.backward.add(origin.id)

    def origins(self, scope: str) -> tuple[Origin, ...]:
        path = tuple(dict.fromkeys(map(int, TAG.findall(scope))))
        if path in self.paths:
            return (self.paths[path],)
        return tuple(self.occurrences.get(path[-1], ())) if path else ()


@dataclass(frozen=True)
class AbstractProgram:
    """An AbstractProgram is what XLA compiles: a jaxpr without its inputs' values.

    One that is only run needs no labels or tags.
    """

    jaxpr: Any
    consts: list[Any]  # values to compile in; if empty, any constants come as the first arguments
    inputs: tuple[str, ...] = ()  # labels, as are the outputs
    outputs: tuple[str, ...] = ()
    tags: Tags = field(default_factory=Tags)
    settings: dict[str, Any] = field(default_factory=lambda: dict(jax.config.values))
    placement: Placement | None = None  # None unless the program is sharded
    donated: tuple[int, ...] = ()  # the positions of the inputs whose buffers the outputs take
    options: dict[str, Any] = field(default_factory=dict)  # the user's `compiler_options`
    symbolic: Any = None  # under --dynamic, the jaxpr with symbols where `jaxpr` has numbers
    ends: tuple[tuple[Origin, ...], ...] = ()  # of each output, for the copies that XLA adds

    @property
    def parameters(self) -> dict[str, str]:
        """Return each input's label, by the identifier that names it in HLO."""
        names: dict[str, str] = {}
        for label in self.inputs:
            name = "_".join(re.findall(r"[A-Za-z0-9]+", label))
            name = name if name[:1].isalpha() and name not in names else f"in{len(names)}_{name}"
            names[name + "_" * keyword.iskeyword(name)] = label
        return names

    @contextlib.contextmanager
    def as_traced(self) -> Iterator[None]:
        """Restore the settings and mesh that the cell was traced under, for this thread alone."""
        settings = self.settings | {
            "jax_compilation_cache_include_metadata_in_key": True,
            "jax_persistent_cache_min_compile_time_secs": float("inf"),
        }
        with contextlib.ExitStack() as stack:
            for name, state in hooks.config_states.items():
                if name in settings and state.value != settings[name]:
                    stack.enter_context(state(settings[name]))
            stack.enter_context(entered(self.placement))
            yield

    def key(self, callbacks: list[Any]) -> Hashable:
        """Return a key that is equal for programs that lower to the same text, tags included.

        The program's host callbacks are no part of it. They are appended to `callbacks`.
        """
        consts = tuple(map(contents, self.consts))
        around = self.inputs, tuple(self.tags.paths), repr(self.settings), self.placement
        return fingerprint(self.jaxpr, callbacks), consts, around, self.donated, repr(self.options)

    def tagged(self, device_kind: str | None = None, keep_frames: bool = False) -> Any:
        """Return the jaxpr with each equation in the name scope of its tag."""
        refuse_freezing(self.jaxpr, self.inputs)

        def scoped(eqn: Any) -> dict[str, Any]:
            stack = eqn.source_info.name_stack.extend(tag := f"kx{self.tags.of(eqn)}x")
            info = eqn.source_info.replace(name_stack=stack)
            changes = {"source_info": info if keep_frames else info.replace(traceback=None)}
            if device_kind and eqn.primitive.name in PALLAS:
                changes["ctx"] = _context(device_kind)
            if eqn.primitive.name == EXPORTED and not keep_frames:
                changes["params"] = {"exported": _anywhere(eqn.params["exported"], tag)}
            return changes

        return map_equations(self.jaxpr, scoped)

    def trace(self, jaxpr: Any, arguments: Sequence[Any], **options: Any) -> Any:
        """Trace the jaxpr, or a tagged copy, under a `jax.jit` with these options, for lowering."""
        # A hit in the persistent cache would skip the compiler, and so the dumps that are shown.
        must_miss = self.settings["jax_compilation_cache_dir"] and self.tags.paths
        scope, count = uuid.uuid4().hex if must_miss else "cell", len(jaxpr.constvars)

        def cell(*arrays: Any) -> Any:
            values = [*self.consts, *arrays]
            with jax.named_scope(scope):
                return jax.core.eval_jaxpr(jaxpr, values[:count], *values[count:])

        kind = inspect.Parameter.POSITIONAL_ONLY
        if named := [inspect.Parameter(name, kind) for name in self.parameters]:
            cell.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
        return jax.jit(cell, donate_argnums=self.donated, **options).trace(*arguments)

    @uncollected()
    def lower(self, platform: str, device_kind: str | None) -> Any:
        """Lower from the inputs' types alone. `device_kind` tells Pallas about an absent GPU."""
        avals = [var.aval for var in self.jaxpr.invars]
        examples = self.placement.examples(avals) if self.placement else avals
        traced = self.trace(self.tagged(device_kind), examples)
        with hooks.CALLBACK_CLIENT.wrapping({"ModuleContext.get_backend": _any_client}):
            return traced.lower(lowering_platforms=(platform,))


def _anywhere(exported: Any, tag: str) -> Any:
    """Let an exported function be lowered for any platform. A finding says if JAX would refuse."""
    checks = (*exported.disabled_safety_checks, jax.export.DisabledSafetyCheck.platform())
    if exported.uses_global_constants:  # working out its sizes inlines it, and drops the call's tag
        text = re.sub(
            r'(?m)^(#loc\d* = loc\(")(?=[^"]*"[()])', rf"\g<1>{tag}/", exported.mlir_module()
        )
        exported = dataclasses.replace(exported, mlir_module_serialized=text.encode())
    return dataclasses.replace(exported, disabled_safety_checks=checks)


class _NoClient:
    def make_python_callback_from_host_send_and_recv(self, callback: Any, *_: Any) -> Any:
        return callback


def _any_client(client_of: Any, context: Any, optional: bool = False) -> Any:
    """Stand in for an absent device's client, which a host callback needs only in order to run."""
    return client_of(context, optional=True) or (None if optional else _NoClient())


def frozen_inputs(jaxpr: Any) -> set[int]:
    frozen = {eqn.invars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "freeze"}
    return {at for at, var in enumerate(jaxpr.invars) if var in frozen}


def refuse_freezing(jaxpr: Any, labels: Sequence[str]) -> None:
    for at in frozen_inputs(jaxpr):
        raise Unavailable(
            f"The cell freezes `{labels[at]}`, and compiled code can freeze only a Ref that it "
            "made. Read it with `[...]`."
        )


def _context(device_kind: str) -> Any:
    device = jax.sharding.AbstractDevice(device_kind, None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.make_jaxpr(jax.lax.neg)(0.0).eqns[0].ctx


def map_equations(jaxpr: Any, changes: Callable[[Any], dict[str, Any]]) -> Any:
    """Copy a jaxpr with some fields of each equation changed. Shared bodies stay shared."""
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(copy, value))
        if isinstance(value, tuple) and any(hooks.jaxprs_in_params({"": value})):
            return type(value)(*map(copy, value))  # a linear solve names its bodies
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if id(value) not in copies:
            if isinstance(value, Jaxpr):
                copies[id(value)] = value.replace(eqns=[equation(eqn) for eqn in value.eqns])
            else:
                copies[id(value)] = value.replace(jaxpr=copy(value.jaxpr))
        return copies[id(value)]

    def equation(eqn: Any) -> Any:
        params = {key: copy(value) for key, value in eqn.params.items()}
        return eqn.replace(**{"params": params, **changes(eqn)})

    return copy(jaxpr)
