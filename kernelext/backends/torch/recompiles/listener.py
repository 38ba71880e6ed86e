"""This module listens to `torch.compile`, for each frame that it converts and each graph break."""

import contextlib
import re
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.compile_log import Compiled, Log, Remark, brief, stack, variable_for
from kernelext.backends.torch import breaks, hooks
from kernelext.backends.torch.dynamo import base_name, quiet, resumed
from kernelext.backends.torch.recompiles import guards
from kernelext.cell import files
from kernelext.cell.reach import Found, Reach
from kernelext.cell.sources import Frame
from kernelext.support.users_code import is_users
from kernelext.support.wording import array_type

_UNSTABLE = re.compile(r' at 0x[0-9a-f]+|File "[^"]*ipykernel_[^"]*", ')


@contextlib.contextmanager
def listening(log: Log) -> Iterator[None]:
    listener = _Listener(log)

    def on_compile(
        convert: Any, code: Any, scope: Any, local: Any, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        with listener.converting(code, local, str(kwargs.get("compile_id"))) as entry, quiet():
            result = convert(code, scope, local, *args, **kwargs)
        if result.guarded_code is not None:
            log.compiled.append(entry)
        return result

    def on_break(log_break: Any, self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            with log.shielded():
                entry = listener.by_id.get(str(hooks.CompileContext.current_compile_id()))
                listener.broke(exc, entry.frames if entry else ())
        log_break(self, code_options, reason, exc)

    # Not a registered callback: `torch._dynamo.reset()` in the cell would drop that.
    @contextlib.contextmanager
    def on_callbacks(install: Any, trigger: Any, compile_id: str) -> Iterator[None]:
        start = time.perf_counter()
        with install(trigger, compile_id):
            yield
        if trigger == hooks.CallbackTrigger.LAZY_BACKWARD:
            listener.backward(compile_id, time.perf_counter() - start)

    def on_call(choose: Any, callback: Any) -> Any:
        function = sys._getframe(2).f_locals.get("fn") if callback else None  # 1 is the patch
        if function is not None and id(function) not in called:
            called[id(function)] = function, _callers(None)
        return choose(callback)

    called: dict[int, tuple[Any, tuple[Frame, ...]]] = {}
    wrappers = {
        "_callback_from_stance": on_call,
        "_compile": on_compile,
        "InstructionTranslatorBase.log_graph_break": on_break,
        "callback_handler.install_callbacks": on_callbacks,
    }
    with hooks.RECOMPILES.wrapping(wrappers):
        yield
    with log.shielded():
        for function, frames in called.values():
            listener.note_if_given_up(function, frames)


class _Listener:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.by_id: dict[str, Compiled] = {}
        # A function's latest compilation, and the parts after its breaks compiled since.
        self.latest: dict[tuple[str, str], tuple[Compiled, set[str]]] = {}

    @contextlib.contextmanager
    def converting(self, code: types.CodeType, local: Any, compile_id: str) -> Iterator[Compiled]:
        entry = self.by_id[compile_id] = Compiled("torch", code.co_name, code, _callers(code))
        with self.log.shielded():
            self._explain(entry, code, local)
        start = time.perf_counter()
        try:
            yield entry
        except Exception as error:
            with self.log.shielded():
                self._gave_up(entry, error)
            raise
        entry.seconds += time.perf_counter() - start

    def broke(self, error: Any, callers: tuple[Frame, ...], heading: str = "") -> None:
        inside = [(f.filename, f.lineno or 0) for f in getattr(error, "real_stack", None) or ()]
        why, fix = breaks.explain(error)
        details = _UNSTABLE.sub("", str(getattr(error, "msg", error))).strip()
        frames = (*callers, *inside)
        told = ((each.frames[-1:], each.summary) for each in self.log.remarks)
        if heading and (frames[-1:], why) in told:  # its caller has met this break already
            why = fix = ""
        summary = f"{why} {heading}".strip()
        self.log.remarks.append(Remark("graph_break", frames, summary, fix, details))

    def backward(self, compile_id: str, seconds: float) -> None:
        if compile_id in self.by_id:
            self.by_id[compile_id].seconds += seconds
        else:  # its forward pass was compiled before the cell
            entry = Compiled("torch", "backward", compile_id, _callers(None), seconds=seconds)
            self.log.compiled.append(entry)

    def note_if_given_up(self, compiled: Any, frames: tuple[Frame, ...]) -> None:
        """Report what hit the limit before this cell. Dynamo doesn't look at it again."""
        reach, limit = Reach(), hooks.dynamo_config.recompile_limit
        reach.add([Found("", compiled)])
        functions = (f for _, f in reach.objects.values() if type(f) is types.FunctionType)
        converted = [entry.identity for entry in self.by_id.values()]
        for code in (f.__code__ for f in functions if is_users(f.__code__.co_filename)):
            count = len(hooks._debug_get_cache_entry_list(code))
            if count >= limit and not any(code is each for each in converted):
                summary = (
                    f"`{_name(code, {})}` reached Dynamo's recompile limit earlier, so a call that "
                    f"matches none of its {count} compilations now runs eagerly, whatever "
                    "`torch.compile` is given."
                )
                fix = "Call `torch.compiler.reset()`, and then compile it again."
                self.log.remarks.append(Remark("recompile_limit", frames, summary, fix))

    def _explain(self, entry: Compiled, code: types.CodeType, local: Any) -> None:
        entry.function, entry.arguments = _name(code, local), _arguments(code, local)
        if cached := hooks._debug_get_cache_entry_list(code):
            change, entry.details = guards.nearest_failure(cached, local)
            # All of torch's own modules are compiled through one wrapper's code.
            is_other = _is_wrapper(code) and change.name == "fn"
            entry.changes = () if is_other else (change,)
        function = code.co_filename, base_name(code)
        if not resumed(code):
            self.latest[function] = entry, set()
        elif function in self.latest:
            first, parts = self.latest[function]
            shared = {c.what for c in first.changes} & {c.what for c in entry.changes}
            if shared and code.co_name not in parts and first.frames == entry.frames:
                entry.follows = first
            parts.add(code.co_name)

    def _gave_up(self, entry: Compiled, error: Exception) -> None:
        if re.search("(?i)recompile ?limit", type(error).__name__ + getattr(error, "gb_type", "")):
            config = hooks.dynamo_config
            eager = ", so calls that match nothing compiled now run eagerly"
            summary = (
                f"`{entry.function}` hit Dynamo's recompile limit"
                f"{'' if isinstance(error, hooks.FailOnRecompileLimitHit) else eager}."
            )
            fix = (
                "Remove the cause of its recompiles, or raise "
                f"`torch._dynamo.config.recompile_limit` from {config.recompile_limit}."
            )
            remark = Remark("recompile_limit", entry.frames, summary, fix, entry.details)
            self.log.remarks.append(remark)
        elif isinstance(error, hooks.Unsupported | hooks.UserError):
            self.broke(
                error, entry.frames, f"This break leaves all of `{entry.function}` uncompiled."
            )


def _callers(callee: types.CodeType | None) -> tuple[Frame, ...]:
    """List the user's frames. A function's first part doesn't count as the caller of its rest."""
    frames = []
    for frame in stack():
        code = frame.f_code
        if is_users(code.co_filename):
            if not (callee and resumed(callee) and base_name(callee) == base_name(code)):
                frames.append((code.co_filename, frame.f_lineno or 0))
            callee = code
    return tuple(reversed(frames))


def _is_wrapper(code: types.CodeType) -> bool:
    return code.co_filename.endswith("external_utils.py") and "fn" in code.co_freevars


def _name(code: types.CodeType, local: Any) -> str:
    if match := resumed(code):
        whole = next((f.f_code for f in stack() if f.f_code.co_name == match[1]), None)
        line = int(match[2]) + files.stripped_lines(code.co_filename)
        return f"{_name(whole, local) if whole else match[1]}, after line {line}"
    if _is_wrapper(code) and "fn" in local:
        return getattr(local["fn"], "__name__", type(local["fn"]).__name__)
    if code.co_name == "<lambda>":
        return variable_for(lambda value: _compiled_code(value) is code) or code.co_name
    return code.co_qualname.rpartition("<locals>.")[2]


def _compiled_code(value: Any) -> Any:
    is_function = isinstance(value, types.FunctionType)
    original = vars(value).get("_torchdynamo_orig_callable") if is_function else None
    return getattr(original, "__code__", None)


def _arguments(code: types.CodeType, local: Any) -> str:
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values = {name: local[name] for name in names if name in local and not name.startswith("__")}
    if _is_wrapper(code):
        values = {f"args[{at}]": value for at, value in enumerate(local["args"])}
    return ", ".join(
        f"{name}: {array_type(value.dtype, tuple(value.shape))}"
        if isinstance(value, torch.Tensor) and not value.is_nested
        else f"{name}={brief(value)}"
        if isinstance(value, int | float | str | None)
        else f"{name}: {type(value).__name__}"
        for name, value in values.items()
        if name != "self"
    )
