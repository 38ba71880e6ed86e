"""This module watches `jax.jit`. JAX's events say when it compiles, and its frames say what."""

import contextlib
import dataclasses
import functools
import os
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from kernelext.backends.compile_log import Compiled, Log, stack, user_frames, variable_for
from kernelext.backends.jax import hooks
from kernelext.backends.jax.recompiles import signatures
from kernelext.backends.jax.recompiles.signatures import Signature
from kernelext.model.recompiles import Change
from kernelext.support.users_code import is_users
from kernelext.support.wording import array_type

_JAX = str(Path(jax.__file__).parent) + os.sep
_RULES = {"_pjit_linearize": "grad", "_pjit_jvp": "jvp", "_pjit_batcher": "vmap"}
_RULES |= {"_pjit_transpose_fancy": "backward"}
_AHEAD = ("jit_trace", "jit_lower")


@contextlib.contextmanager
def listening(log: Log) -> Iterator[None]:
    hooks.RECOMPILES.require()
    listener = _Listener(log)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@dataclasses.dataclass
class _Call:
    """A _Call is what the stack shows of the jitted call that is being compiled."""

    fun: Any = None
    info: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    under: tuple[str, ...] = ()  # transformations applied outside the `jit`
    avals: tuple[Any, ...] = ()  # these and the shardings are the transformed program's
    shardings: tuple[Any, ...] = ()
    signature: Signature | None = None  # kept if the call returned, to be compiled later
    site: int = 0  # the instruction in the user's innermost frame


class _Listener:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.tracing, self.lowering = hooks.JAXPR_TRACE_EVENT, hooks.JAXPR_TO_MLIR_MODULE_EVENT
        # JAX's caches are copied before the cell, since a call enters them before it is compiled.
        self.traced: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        for function, context, key, _ in hooks.traced_keys():
            self.traced[_lineage(function())].append((function, context, *key))
        self.lowered: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        for jaxpr, _, key, named in hooks.lowered_keys():
            if (program := jaxpr()) is not None:
                shardings = tuple(map(_specified, key[0] if key else named["in_shardings"]))
                source = getattr(program, "jaxpr", program).debug_info.func_src_info
                self.lowered[source].append((tuple(program.in_avals), shardings))
        self.known: dict[tuple[int, ...], list[Signature]] = {}
        self.codes: list[Any] = []  # kept alive, so that no other takes the same id
        self.spent: dict[str, float] = {}  # seconds of tracing and lowering, by function name
        self.ahead: dict[str, _Call] = {}  # traced or lowered by hand, and not yet compiled
        self.forward: dict[str, Compiled] = {}

    def __call__(self, event: str, duration_secs: float, **about: Any) -> None:
        if event not in (self.tracing, self.lowering, hooks.BACKEND_COMPILE_EVENT):
            return
        name = str(about.get("fun_name")).removeprefix("jit(").removesuffix(")")
        with self.log.shielded():
            if event == self.tracing:
                self.spent[name] = duration_secs
            elif event == self.lowering:
                self.spent[name] = self.spent.get(name, 0) + duration_secs
            else:
                self._compiled(name, self.spent.pop(name, 0) + duration_secs)
                return
            if any(frame.f_code.co_name in _AHEAD for frame in stack()):
                call = _call()
                if call.fun is not None:  # its arguments aren't kept, so their memory can be freed
                    now = _signature(call)
                    self.ahead[name] = _Call(call.fun, site=call.site, signature=now)

    def _compiled(self, name: str, seconds: float) -> None:
        call = _call()
        if call.fun is None and not call.under:
            call = self.ahead.pop(name, call)
        if "backward" in call.under and name in self.forward:
            self.forward.pop(name).seconds += seconds
            return
        frames = user_frames()
        entry = Compiled("jax", name, (frames, call.site, name), frames, seconds=seconds)
        self.log.compiled.append(entry)
        if call.fun is None:  # a backward pass, whose function has returned
            entry.internal = not any(each.startswith(f"{name} at ") for each in self._users())
        else:
            entry.internal = _codes(call.fun)[-1].co_filename.startswith(_JAX)
        if "grad" in call.under:
            self.forward[name] = entry
        if entry.internal or call.fun is None:
            entry.arguments = ", ".join(array_type(a.dtype, a.shape) for a in call.avals[:8])
        else:
            self._explain(entry, call)
            if name.startswith("<"):
                entry.function = variable_for(functools.partial(_is_jit_of, call.fun)) or name
        for rule in () if entry.internal else call.under:
            entry.function = f"{rule}({entry.function})"

    def _users(self) -> Iterator[str]:
        """Return where each jitted function that isn't JAX's own was defined."""
        places = (info.fun_sourceinfo for _, _, (info, *_), _ in hooks.traced_keys())
        return (place for place in places if f" at {_JAX}" not in (place or ""))

    def _explain(self, entry: Compiled, call: _Call) -> None:
        lineage = entry.identity = _lineage(call.fun)
        if lineage not in self.known:
            self.codes.append(_codes(call.fun))
            self.known[lineage] = list(self._earlier(lineage))
        now, known = call.signature or _signature(call), self.known[lineage]
        entry.arguments = now.describe()
        # Of a call before the cell, the transformations are unknown, and so is a batch's size.
        comparable = [now.under] if "vmap" in call.under else [now.under, None]
        alike = [each for each in known if each.under in comparable]
        same = [each for each in alike if each.function() is call.fun]
        if same:
            nearest = min(reversed(same), key=now.distance)
            entry.changes = tuple(now.changes_from(nearest))
            if not entry.changes and nearest.under is not None:
                entry.changes = (Change("unknown", ""),)
        elif alike and not any(each.function() is call.fun for each in known):
            entry.changes = (Change("function", ""),)
        known.append(now)

    def _earlier(self, lineage: tuple[int, ...]) -> Iterator[Signature]:
        for function, context, info, parsed, avals, *_ in self.traced.get(lineage, ()):
            # One that was only ever traced, inside another `jit` say, was never compiled.
            if programs := self.lowered.get(info.fun_sourceinfo):
                placed = [shardings for types, shardings in programs if types == tuple(avals)]
                for shardings in placed or [()]:
                    yield _parsed(function, context, info, parsed, avals, shardings, None)


def _call() -> _Call:
    call, pjit_file = _Call(), hooks.pjit_file
    for frame in stack():
        code = frame.f_code
        if is_users(code.co_filename):
            call.site = frame.f_lasti
            break
        if code.co_filename != pjit_file or call.fun is not None:
            continue
        if code.co_name in _RULES:
            call.under += (_RULES[code.co_name],)
        elif code.co_name == "_pjit_call_impl_python":
            local = frame.f_locals
            call.avals = tuple(local["jaxpr"].in_avals)
            call.shardings = tuple(
                _specified(given) or (arg.sharding if getattr(arg, "committed", False) else None)
                for arg, given in zip(local["args"], local["in_shardings"], strict=False)
            )
        elif code.co_name in ("cache_miss", *_AHEAD) and "backward" not in call.under:
            local = frame.f_locals
            jitted = local.get("jit_func")
            call.fun = jitted._fun if jitted else local["fun"]
            call.info = jitted._jit_info if jitted else local["jit_info"]
            call.args, call.kwargs = local["args"], local["kwargs"]
    call.under = call.under[::-1]  # the innermost transformation's rule is called first
    return call


def _signature(call: _Call) -> Signature:
    info, kwargs = call.info, call.kwargs
    passed = call.args, tuple(kwargs.values()), tuple(kwargs)
    static = info.static_argnums, info.static_argnames
    parsed, leaves = hooks.parse_arguments(*passed, *static, hooks.tracing_registry)
    avals = call.avals if len(call.avals) == len(leaves) else map(hooks.shaped_abstractify, leaves)
    context = hooks.trace_context()
    now = _parsed(weakref.ref(call.fun), context, info, parsed, avals, call.shardings, call.under)
    names = signatures.positional_names(info.fun_signature, len(call.args))
    for name, value in (*zip(names, call.args, strict=True), *kwargs.items()):
        if name in now.trees:
            paths = jax.tree_util.tree_leaves_with_path(value)
            now.labels[name] = [name + jax.tree_util.keystr(path) for path, _ in paths]
    return now


def _parsed(
    function: Any,
    context: tuple[Any, ...],
    info: Any,
    parsed: Any,
    avals: Any,
    shardings: tuple[Any, ...],
    under: tuple[str, ...] | None,
) -> Signature:
    """Build a Signature. JAX lists static and traced arguments apart, each with keywords last."""
    keywords = frozenset([*parsed.dynamic_arg_names, *parsed.static_arg_names])
    count = len(parsed.dynamic_arg_treedefs) + len(parsed.static_args) - len(keywords)
    names = signatures.positional_names(info.fun_signature, count)
    static = [name for at, name in enumerate(names) if {at, at - count} & {*info.static_argnums}]
    traced = [name for name in names if name not in static] + [*parsed.dynamic_arg_names]
    trees = dict(zip(traced, parsed.dynamic_arg_treedefs, strict=True))
    avals = tuple(avals)
    placed = shardings if len(shardings) == len(avals) else [signatures.UNKNOWN] * len(avals)
    flat = zip(avals, placed, strict=True)
    leaves = {name: [next(flat) for _ in range(tree.num_leaves)] for name, tree in trees.items()}
    statics = dict(zip([*static, *parsed.static_arg_names], parsed.static_args, strict=True))
    settings = dict(zip(hooks.trace_context_names(), context, strict=True))
    settings.pop("axis_env_state", None)  # it follows from the transformations
    options = {
        "donate_argnums": info.donate_argnums,
        "in_shardings": info.in_shardings_leaves,
        "out_shardings": info.out_shardings_leaves,
        "compiler_options": info.compiler_options_kvs,
        "keep_unused": info.keep_unused,
    }
    return Signature(function, under, trees, leaves, statics, keywords, settings, options)


def _specified(sharding: Any) -> Any:
    return sharding if isinstance(sharding, jax.sharding.Sharding) else None


def _is_jit_of(function: Any, value: Any) -> bool:
    return type(value).__name__ == "PjitFunction" and getattr(value, "_fun", None) is function


def _codes(function: Any) -> list[types.CodeType]:
    """Return the code of each wrapper, such as `jax.grad`'s, and last of the function itself."""
    codes = []
    for _ in range(32):  # `__wrapped__` can lead in a circle
        if isinstance(function, functools.partial):
            function = function.func
            continue
        for holder in (function, type(function).__call__):
            if isinstance(code := getattr(holder, "__code__", None), types.CodeType):
                codes.append(code)
                break
        if (function := getattr(function, "__wrapped__", None)) is None:
            break
    return codes or [_codes.__code__]


def _lineage(function: Any) -> tuple[int, ...]:
    """Return a key that is the same for all functions that one `def` or `lambda` has made."""
    return tuple(map(id, _codes(function)))
