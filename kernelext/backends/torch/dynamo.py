"""This module watches Dynamo convert frames, to learn of graph breaks, failures and callers."""

import contextlib
import functools
import logging
import os
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import CO_GENERATOR
from pathlib import Path
from typing import Any

import torch

from kernelext.backends.torch import breaks, hooks
from kernelext.backends.torch.compile_arguments import is_boundary, is_fullgraph
from kernelext.backends.torch.eager.sites import roles
from kernelext.backends.torch.on_target.dispatch import EXPORTED
from kernelext.backends.torch.sharding import placements
from kernelext.cell import tracebacks
from kernelext.cell.sources import Frame, Sources
from kernelext.model import Finding
from kernelext.support.errors import first_line
from kernelext.support.users_code import is_shown, is_users

# Far above Dynamo's own limits, past which it would quietly stop compiling.
_LIMITS = {"recompile_limit": 256, "accumulated_recompile_limit": 4096}
_MOST_ENTRIES = 64  # a function that a day's edits have compiled this often starts afresh
_OWN, _TORCH = f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}"
_DTENSOR = f"{Path(_TORCH, 'distributed', 'tensor')}{os.sep}"
_IN_ORDER = "kernelext_sdpa_kernel"
_ASKS_DEVICE = ("is_cuda", "is_cpu", "is_mps")
_GAVE_UP = (
    "All of {} runs eagerly, because torch.compile can't start a new graph after a break here. "
    "It never can inside a loop or a `try`."
)


@dataclass(frozen=True)
class Event:
    kind: str  # the kind of finding that it becomes
    frames: tuple[Frame, ...]  # outermost first
    message: str
    is_usual: bool = False  # whether every compiled training step or generation has it
    cause: str = ""  # why the graph broke and what to do, which is said once for each place


@dataclass
class Watch:
    """A Watch records what Dynamo does while it compiles `cell` and the functions that it calls."""

    cell: types.CodeType
    on_converted: Callable[[], None] = lambda: None  # called just before the user's code runs
    on_failure: Callable[[], None] = lambda: None  # called before code that will probably raise
    events: list[Event] = field(default_factory=list)
    installed: list[str] = field(default_factory=list)  # global names that compiled code needs
    lines: dict[tuple[str, str], int] = field(default_factory=dict)  # see `blame`
    questions: list[tuple[Frame, ...]] = field(default_factory=list)  # about a tensor's device
    has_run: bool = False  # whether any of the cell may have been executed
    abandoned: bool = False  # whether Dynamo gave up on the cell's own function
    converting: Any = None  # the code that Dynamo is converting
    seen: dict[int, types.CodeType] = field(default_factory=dict)  # code that Dynamo had not met
    namespaces: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)

    def callers(self, running: Any = None) -> tuple[Frame, ...]:
        """Return the user's frames that led to the function being converted, or to `running`."""
        # After a graph break a function is compiled alone, and only the real stack has its caller.
        frames: list[Frame] = []
        callee = running or self.converting
        frame: types.FrameType | None = sys._getframe()
        while running and frame is not None:  # unlike one being converted, it has a frame already
            code, frame = frame.f_code, frame.f_back
            running = (code.co_filename, code.co_name) != (callee.co_filename, callee.co_name)
        while frame is not None and not self._is_cell(callee):
            code = frame.f_code
            # The rest of a function is called by its first part, which isn't a caller of its own.
            if is_shown(code.co_filename) or self._is_cell(code):
                if not (resumed(callee) and _same_function(callee, code)):
                    frames.append((code.co_filename, frame.f_lineno))
                callee = code
            frame = frame.f_back
        return tuple(reversed(frames))

    def findings(self, sources: Sources, with_usual: bool = True) -> list[Finding]:
        """Return one finding for each place and kind, as each caller meets a break again."""
        found: dict[tuple[Any, ...], Finding] = {}
        for event in (each for each in self.events if with_usual or not each.is_usual):
            where = sources.cell_line(event.frames), sources.places(event.frames)[-1:]
            cause = event.cause * (("graph_break", where) not in found)
            finding = sources.finding(event.kind, event.frames, f"{cause} {event.message}".strip())
            found.setdefault((event.kind, where), finding)
        return list(found.values())

    def blame(self, frames: Sequence[Frame], function: Any = None) -> None:
        """Note the line to show in a traceback if the compiled form of a function raises."""
        code = function or self.converting
        if frames:
            self.lines[code.co_filename, code.co_name] = frames[0][1]

    def correct(self, error: BaseException) -> None:
        """Fix a traceback, where code that Dynamo rewrote often claims its first line."""
        entries = list(tracebacks.entries(error))
        for at, entry in enumerate(entries):
            code = entry.tb_frame.f_code
            line = self.lines.get((code.co_filename, code.co_name))
            if line and code in hooks.output_codes:
                place = line, code.co_name, code.co_firstlineno
                entries[at] = tracebacks.at_line(entry.tb_frame, *place)
        tracebacks.link(error, entries)

    def is_last(self, graph: Any) -> bool:
        """Say whether the cell ends with this graph, so that nothing more needs to run."""
        return self._is_cell(self.converting) and not graph.compile_subgraph_reason.graph_break

    def _is_cell(self, code: types.CodeType) -> bool:
        return _same_function(code, self.cell)


def _same_function(a: types.CodeType, b: types.CodeType) -> bool:
    return a.co_filename == b.co_filename and base_name(a) == base_name(b)


def resumed(code: types.CodeType) -> re.Match[str] | None:
    """Match the name and line in what Dynamo calls the rest of a function after a graph break."""
    return re.fullmatch(rf"{hooks.TORCH_DYNAMO_RESUME_IN_PREFIX}_(.*)_at_(\d+)", code.co_name)


def base_name(code: types.CodeType) -> str:
    return match[1] if (match := resumed(code)) else code.co_name


@contextlib.contextmanager
def watching(watch: Watch, private: bool = False) -> Iterator[None]:
    """Report this thread's work in Dynamo to `watch`. `private` spares the user's compilations."""
    thread = threading.get_ident()
    crowded: list[types.CodeType] = []

    def on_frame(convert: Any, wrapper: Any, frame: Any, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return convert(wrapper, frame, *args)
        if frame.f_code.co_filename.startswith(_OWN):  # such as the mode that sees each operator
            return _skipped(below_too=True, for_good=True)
        code = watch.converting = frame.f_code
        users = code is watch.cell or is_users(code.co_filename)
        watch.has_run |= users and code is not watch.cell  # the cell's may be from the cache
        if id(frame.f_globals) not in watch.namespaces:
            watch.namespaces[id(frame.f_globals)] = frame.f_globals, set(frame.f_globals)
        entries = len(hooks._debug_get_cache_entry_list(code))
        if entries >= _MOST_ENTRIES and not private:
            crowded.append(code)
        if not entries:
            watch.seen[id(code)] = code
        elif private and id(code) not in watch.seen:
            note = f"`{code.co_name}` ran eagerly, to leave your own compilation of it alone."
            watch.events.append(Event("fallback", watch.callers(), note))
            return hooks.ConvertFrameReturn(apply_to_code=False)
        # A library's loop over tokens runs eagerly, as it does for those who compile their model.
        generating, in_module = _in_generate() if private else (False, False)
        if private and not (users or in_module) and (generating or code.co_name == "generate"):
            return _skipped(below_too=False, for_good=False)
        if private and _is_half_a_layer(frame):
            return _skipped(below_too=True, for_good=False)
        # As under torch.compile, one graph with symbolic sizes then serves a growing cache.
        growing = {"automatic_dynamic_shapes": True} if generating else {}
        try:
            with quiet(), hooks.dynamo_config.patch(growing):
                result = convert(wrapper, frame, *args)
        except (hooks.TorchDynamoException, AssertionError) as error:
            # Either the back end failed and not the tracing, or the user has asked for this error.
            if isinstance(error, hooks.ShortenTraceback) or is_fullgraph(wrapper):
                raise
            # Run eagerly, the user's mistake raises its own exception from its own line.
            watch.on_failure()
            faking = re.search(r"with fake tensors: .*?: got (.{1,200})", str(error))
            cause = faking[1] if faking else first_line(error)
            note = f"torch.compile can't trace this, so it ran eagerly. {cause}"
            watch.events.append(Event("fallback", _frames(watch, error), note))
            result = _skipped(below_too=True, for_good=False)
        if users:
            watch.on_converted()
            watch.has_run = True
        return result

    def on_break(log_break: Any, translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if threading.get_ident() == thread and not exc.logged:
            frames = _frames(watch, exc)
            event = Event("graph_break", frames, "", breaks.is_usual(exc), str(breaks.explain(exc)))
            watch.events += [] if is_boundary(exc) else [event]
            watch.blame(frames[len(watch.callers()) :])
            if getattr(exc, "gb_type", "") == "Observed exception":
                watch.on_failure()
        log_break(translator, code_options, reason, exc)

    def on_trace(trace: Any, converter: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return trace(converter, frame, *args, **kwargs)
        except (hooks.Unsupported, hooks.UserError) as error:
            # Dynamo gives up on the whole function, and tells no one.
            code = frame.f_code
            is_reported = is_users(code.co_filename) and not code.co_flags & CO_GENERATOR
            if threading.get_ident() == thread and is_reported:
                watch.abandoned |= code is watch.cell
                whole = "the cell" if _same_function(code, watch.cell) else "this function"
                note, cause = _GAVE_UP.format(whole), str(breaks.explain(error))
                is_usual = is_boundary(error) or breaks.is_exchanging(error)
                watch.events.append(Event("fallback", _frames(watch, error), note, is_usual, cause))
            raise

    def install(_: Any, scope: dict[str, Any], name: str, value: Any) -> Callable[[], object]:
        # Dynamo's own hook fails noisily if the name has gone, as it has after %reset or at exit.
        scope[name] = value
        watch.installed.append(name)
        return functools.partial(scope.pop, name, None)

    required = {
        "CleanupHook.create": install,
        "CatchErrorsWrapper.__call__": on_frame,
        "InstructionTranslatorBase.log_graph_break": on_break,
        "ConvertFrameAssert.__call__": on_trace,
        "has_tensor_in_frame": _is_worth_tracing,
    }
    with (
        hooks.DYNAMO.wrapping(required),
        hooks.NEW_GLOBALS.wrapping({"InstructionTranslatorBase._load_global": _load_global}),
        hooks.MODE_LINES.wrapping({"OutputGraph.create_node": _node_with_line}),
        hooks.QUESTIONS.wrapping(
            {"InstructionTranslatorBase._load_attr": functools.partial(_load_attribute, watch)}
        ),
        hooks.MODE_LINES.wrapping({"SubgraphTracer.create_proxy": _proxy_with_callers}),
        hooks.ATTENTION_ORDER.wrapping({"SDPAKernelVariable.fn_name": _attention_context}),
        hooks.ATTENTION_ORDER.adding("attention_module", _IN_ORDER, _in_order),
        hooks.GUARD_TIMING.replacing({"profile_guard_manager": lambda *_: 0.0}),
        hooks.dynamo_config.patch(_LIMITS),
    ):
        yield
    for code in crowded:
        hooks.reset_code(code)


def _attention_context(usual: Any, variable: Any) -> str:
    """Name what enters `sdpa_kernel` again after a graph break. Dynamo's drops `set_priority`."""
    return _IN_ORDER if variable.set_priority else str(usual(variable))


def _in_order(*backends: Any) -> Any:
    return torch.nn.attention.sdpa_kernel(list(backends), set_priority=True)


def _is_worth_tracing(has_tensor: Any, frame: Any) -> bool:
    """Dynamo would skip a function whose tensors are all globals, as a notebook's are."""
    return is_users(frame.f_code.co_filename) or bool(has_tensor(frame))


def _load_global(load: Any, translator: Any, instruction: Any) -> None:
    """Before torch 2.16, Dynamo can't read back a global that the traced code has just created."""
    name, effects = instruction.argval, translator.output.side_effects
    if name in translator.f_globals or name not in translator.symbolic_globals:
        load(translator, instruction)
    else:
        translator.push(effects.load_global(effects[translator.symbolic_globals[name]], name))


def _node_with_line(create_node: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo gives no line to the node that enters or leaves `no_grad` or autocast."""
    node = create_node(*args, **kwargs)
    if node.op == "call_function" and not node.stack_trace:
        node.stack_trace = "".join(hooks.TracingContext.extract_stack().format())
    return node


def _proxy_with_callers(create_proxy: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
    """An exported program's node has the lines that it was exported from, but not its caller's."""
    proxy = create_proxy(tracer, *args, **kwargs)
    if tracer.output_graph.current_tx.f_code.co_filename.startswith(EXPORTED):
        callers = "".join(hooks.TracingContext.extract_stack().format())
        proxy.node.stack_trace = callers + (proxy.node.stack_trace or "")
    return proxy


def _load_attribute(watch: Watch, load: Any, translator: Any, name: Any) -> None:
    """Note where traced code asks what kind of device a tensor is on."""
    load_on = translator.stack[-1]
    is_device = name == "type" and type(vars(load_on).get("value")) is torch.device
    filename = translator.f_code.co_filename
    if (is_device or name in _ASKS_DEVICE) and not filename.startswith(_TORCH):
        stack = hooks.TracingContext.extract_stack()
        watch.questions.append((*watch.callers(), *((f.filename, f.lineno or 0) for f in stack)))
    load(translator, name)


def _is_half_a_layer(frame: Any) -> bool:
    """Say whether this is a hook of tensor parallelism, or a split embedding without its hooks.

    Neither can be compiled alone, because a mask passes between them outside any graph.
    """
    if frame.f_code is torch.nn.Embedding.forward.__code__:
        return placements.is_dtensor(type(frame.f_locals["self"].weight))
    return bool(frame.f_code.co_filename.startswith(_DTENSOR))


def _skipped(below_too: bool, for_good: bool) -> Any:
    """Return Dynamo's answer for a frame that runs as it is."""
    skip, usual = hooks.FrameAction.SKIP, hooks.FrameAction.DEFAULT
    strategy = hooks.FrameExecStrategy(skip, skip if below_too else usual)
    return hooks.ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=for_good)


def _in_generate() -> tuple[bool, bool]:
    """Say whether a `generate` is running, and whether it is in a call of a module."""
    frame, in_module = sys._getframe(), False
    while frame.f_back:
        frame = frame.f_back
        if roles("", frame.f_code.co_name):
            return True, in_module
        in_module |= frame.f_code.co_name == "_call_impl"
    return False, False


def _frames(watch: Watch, error: Exception) -> tuple[Frame, ...]:
    stack = getattr(error, "real_stack", None) or ()
    return (*watch.callers(), *((frame.filename, frame.lineno or 0) for frame in stack))


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the pages that Dynamo logs about each break. Our findings say the same."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo (does not know|detected)")
            # torch parses a hand-written kernel's options, though nothing is compiled with them.
            warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
            yield
    finally:
        logging.disable(before)
