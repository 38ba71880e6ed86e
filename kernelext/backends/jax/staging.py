"""This module stages a cell: it runs the cell's Python with tracers in place of its arrays."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks, jit_options, sharding, user_caches
from kernelext.backends.jax.jaxprs import ClosedJaxpr, used_variables
from kernelext.backends.jax.symbols import Symbolic
from kernelext.backends.jax.xla.placement import Placement
from kernelext.cell.arrays import has_same_bytes
from kernelext.cell.reach import Found, Reach
from kernelext.model import Finding
from kernelext.support.errors import UsageError
from kernelext.support.users_code import is_users

NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


class NeedsText(BaseException):
    """The cell printed an array, which has no value yet. `display` would catch an Exception."""


@dataclass(frozen=True)
class Staged:
    jaxpr: Any  # its invars are `inputs`, and its constvars `consts`
    consts: list[Any]
    inputs: list[Found]
    outputs: list[str]  # labels
    sparse_inputs: list[Found] = field(default_factory=list)
    mesh: Any = field(default_factory=sharding.context)  # what `jax.set_mesh` set for it
    donated: tuple[int, ...] = ()  # the positions of the inputs whose buffers the outputs take
    options: tuple[jit_options.Given, ...] = ()
    symbolic: Symbolic | None = None  # under --dynamic, when `jaxpr` has the present sizes

    @property
    def placement(self) -> Placement | None:
        return sharding.placement(self.jaxpr, self.inputs, self.mesh)

    def reading(self, refs: Collection[int]) -> list[Found]:
        """Return the inputs, with the contents of the Refs at these positions in their places."""
        inputs = enumerate(self.inputs)
        return [Found(f.label, f.value[...]) if at in refs else f for at, f in inputs]

    def evaluate(self, *inputs: Any) -> list[Any]:
        return list(jax.core.eval_jaxpr(self.jaxpr, self.consts, *inputs))

    def evaluate_purely(self, *arrays: Any) -> list[Any]:
        """Evaluate with an array in place of each Ref. The Refs' last contents end the outputs."""
        refs = [at for at, found in enumerate(self.inputs) if isinstance(found.value, jax.Ref)]
        inputs = [jax.new_ref(array) if at in refs else array for at, array in enumerate(arrays)]
        return [*self.evaluate(*inputs), *(jax.freeze(inputs[at]) for at in refs)]


def stage(
    reach: Reach,
    body: Callable[[dict[int, Any]], list[Found]],
    retyped: Sequence[tuple[Found, Any]] = (),
    kept: Collection[int] = (),
) -> Staged:
    """Trace `body`, which gets the tracers by array id, runs the cell, and lists its outputs.

    The tracers of `retyped` arrays get those types. The arrays whose ids are `kept` are inputs even
    if they aren't read. The caller must put the arrays back.
    """
    types = {key: (f, f.value) for key, f in reach.arrays["jax"].items() if is_alive(f.value)}
    types |= {id(found.value): (found, aval) for found, aval in retyped}
    arrays = [found for found, _ in types.values()]
    labels: list[str] = []
    options: list[jit_options.Given] = []
    top_level = hooks.get_opaque_trace_state() if _may_use_flax() and hooks.FLAX else None

    def cell(*tracers: Any) -> list[Any]:
        stand_ins = {id(found.value): t for found, t in zip(arrays, tracers, strict=True)}
        reach.replace(stand_ins)
        with (
            _passing_for(top_level) if top_level else contextlib.nullcontext(),
            jit_options.collecting(options),
        ):
            outputs = body(stand_ins)
        labels.extend(found.label for found in outputs)
        return [found.value for found in outputs]

    # The cell's own waits do nothing. If the program is run, all of it is waited for.
    no_wait = hooks.STAGING.adding("Tracer", "block_until_ready", lambda tracer: tracer)
    with (
        user_caches.apart(),
        no_wait,
        sharding.watching_set_mesh() as meshes,
        _copying_numpy() as originals,
    ):
        closed = jax.make_jaxpr(cell)(*(example for _, example in types.values()))
    staged = _only_what_is_read(closed, arrays, reach, labels, kept, originals)
    staged = dataclasses.replace(staged, options=tuple(options))
    return dataclasses.replace(staged, mesh=meshes[0]) if meshes else staged


@contextlib.contextmanager
def _copying_numpy() -> Iterator[dict[int, Any]]:
    """Give JAX a copy of each NumPy array as it is now, since the cell may go on to change it.

    This yields the arrays, by the id of what JAX has made of each copy.
    """
    thread, originals = threading.get_ident(), dict[int, Any]()
    latest: dict[int, tuple[np.ndarray, Any]] = {}

    def canonical(convert: Any, value: Any) -> Any:
        # A broadcast array is read-only, and its copy could be huge.
        if type(value) is not np.ndarray or 0 in value.strides or threading.get_ident() != thread:
            return convert(value)
        copy, made = latest.get(id(value), (None, None))
        if copy is None or not has_same_bytes(copy, value):
            copy, made = latest[id(value)] = (copy := value.copy()), convert(copy)
            originals[id(made)] = value
        return made

    with hooks.CONSTANTS.wrapping({"canonicalize_value": canonical}):
        yield originals


@contextlib.contextmanager
def caught() -> Iterator[list[Exception]]:
    """Collect the errors that say that one of this trace's arrays has no value, caught or not."""
    is_ours, errors = tracer_test(), list[Exception]()

    def note(initialise: Any, error: Exception, *args: Any) -> None:
        initialise(error, *args)
        subject = sys._getframe(2).f_locals.get("tracer")  # frame 1 is the patch
        if isinstance(error, NEEDS_VALUE) and (subject is None or is_ours(subject)):
            errors.append(error)

    with hooks.CAUGHT.wrapping({"new_error": note}):
        yield errors


def by_the_user(errors: list[Exception]) -> list[Exception]:
    """Return the errors that the user's own code caught. A library catches them by design."""
    tracebacks = ((error, error.__traceback__) for error in errors)
    return [error for error, tb in tracebacks if tb and is_users(tb.tb_frame.f_code.co_filename)]


def findings() -> list[Finding]:
    """Return a finding for each optional hook that staging uses and this release of JAX lacks."""
    groups = [hooks.TRACE_CACHES, hooks.JIT_OPTIONS, hooks.CONSTANTS, hooks.CAUGHT]
    groups += [hooks.FLAX] * _may_use_flax()
    return [finding for group in groups for finding in group.findings()]


def _may_use_flax() -> bool:
    # Never import it: from jax 0.12 that changes jit's key, and the user's functions compile again.
    return "jax.extend.core" in sys.modules


def _passing_for(outer: Any) -> contextlib.AbstractContextManager[Any]:
    """Make our trace pass for `outer`: Flax lets an object change only under its own trace."""
    ours = hooks.get_opaque_trace_state()

    def answer(ask: Any, *args: Any, **kwargs: Any) -> Any:
        state = ask(*args, **kwargs)
        return outer if state == ours else state

    return hooks.FLAX.wrapping({"get_opaque_trace_state": answer})


def tracer_test() -> Callable[[Any], bool]:
    """Return a function that says whether a value is a tracer of the trace that is running."""
    trace = hooks.find_top_trace(())
    return lambda value: issubclass(type(value), jax.core.Tracer) and value._trace is trace


def refusing_text() -> contextlib.AbstractContextManager[None]:
    """Raise NeedsText where the user's `print(y)` would show a tracer in place of numbers."""
    is_ours = tracer_test()

    def guard(method: Any, tracer: Any, *args: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename  # frame 1 is the patch
        if is_ours(tracer) and (is_users(caller) or "/IPython/" in caller):
            raise NeedsText
        return method(tracer, *args)

    return hooks.TRACER_TEXT.wrapping(dict.fromkeys(hooks.TRACER_TEXT.hooks, guard))


def restage(
    staged: Staged,
    function: Callable[..., Any],
    inputs: list[Found],
    outputs: list[str],
    types: dict[int, Any] | None = None,
) -> Staged:
    """Stage a function of a staged cell. `types` has other types for some inputs, by their ids."""
    examples = [(types or {}).get(id(value), value) for _, value in inputs]
    with user_caches.apart():
        closed = jax.make_jaxpr(function)(*examples)
    jaxpr = _without_values(closed.jaxpr, closed.jaxpr.constvars)
    consts = list(closed.consts)
    return dataclasses.replace(staged, jaxpr=jaxpr, consts=consts, inputs=inputs, outputs=outputs)


def refuse_abstract(inputs: list[Found], message: str) -> None:
    """Raise the message, with the input's label for `{}`, if an input is only a shape."""
    for label, value in inputs:
        if isinstance(value, jax.ShapeDtypeStruct):
            raise UsageError(message.format(label))


def living_arrays(reach: Reach) -> list[Any]:
    """Return the arrays and Refs that the cell can reach and that have values."""
    alive = filter(is_alive, reach.values("jax"))
    return [value for value in alive if not isinstance(value, jax.ShapeDtypeStruct)]


def is_alive(array: Any) -> bool:
    """Say whether an array is usable. A donated one or a leaked tracer is left to fail if used."""
    if isinstance(array, jax.core.Tracer):
        return False
    return not (isinstance(array, jax.Array) and array.is_deleted())


def _only_what_is_read(
    closed: Any,
    arrays: list[Found],
    reach: Reach,
    labels: list[str],
    kept: Collection[int],
    originals: dict[int, Any],
) -> Staged:
    jaxpr, read = closed.jaxpr, used_variables(closed.jaxpr)
    given = zip(jaxpr.invars, arrays, strict=True)
    inputs = {var: found for var, found in given if var in read or id(found.value) in kept}
    consts = {}
    for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
        if label := _label_of(const, reach, originals.get(id(const))):
            inputs[var] = Found(label, const)
        else:
            consts[var] = const
    unnamed = jaxpr.debug_info.with_unknown_names()
    jaxpr = jaxpr.replace(constvars=list(consts), invars=list(inputs), debug_info=unnamed)
    jaxpr = _without_values(jaxpr, consts)
    return Staged(jaxpr, list(consts.values()), list(inputs.values()), labels)


def _without_values(jaxpr: Any, constvars: Iterable[Any]) -> Any:
    """Detach the constants' arrays, which from jax 0.12 a jaxpr holds and would keep alive."""
    is_closed = isinstance(jaxpr, ClosedJaxpr)
    return ClosedJaxpr(jaxpr, [var.aval for var in constvars]) if is_closed else jaxpr


def _label_of(const: Any, reach: Reach, original: Any) -> str | None:
    """Return a constant's label, if any. NumPy needs values, so its arrays arrive as constants."""
    if isinstance(const, jax.Array | jax.Ref):
        found = reach.arrays["jax"].get(id(const))
        return found.label if found else None
    host = np.asarray(const)
    same_shape = [f for f in reach.arrays["numpy"].values() if f.value.shape == host.shape]
    for label, array in sorted(same_shape, key=lambda f: f.value is not original):
        # JAX narrows a 64-bit array into a copy, so identity can't tell.
        narrowed = array.dtype.kind in "biufcV" and jax.dtypes.canonicalize_dtype(array.dtype)
        if narrowed == host.dtype and array.astype(narrowed).tobytes() == host.tobytes():
            return label
    return None
