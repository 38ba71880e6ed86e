"""This module keeps an inspection out of the caches that hold the user's own compilations."""

import contextlib
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.compile_arguments import Arguments, backend_of
from kernelext.backends.torch.dynamo import Watch, watching
from kernelext.cell.holders import is_dynamos
from kernelext.support.garbage import instances
from kernelext.support.users_code import is_users

_backends: list[Callable[..., Any]] = []


def private_backend(graph: Any, inputs: list[Any]) -> Any:
    """Call the present back end. Dynamo keeps a back end for good, so this one holds nothing."""
    return _backends[-1](graph, inputs)


@dataclass(frozen=True)
class _Standing:
    """This stands for the back end of one of the user's compiled functions.

    Dynamo reuses a compilation only for an equal back end, so other arguments compile anew.
    """

    arguments: Arguments

    def __call__(self, graph: Any, inputs: list[Any]) -> Any:
        with hooks.inductor_config.patch(self.arguments.options):
            return private_backend(graph, inputs)


def _keeping_arguments(force: Any, callback: Any) -> Any:
    """A stance would force the same back end on every compiled function, and drop `fullgraph`."""
    forced = force(callback)
    if not (callback and forced) or backend_of(callback) is private_backend:
        return forced
    backend = _Standing(Arguments.of(callback))
    if not backend.arguments.fullgraph:
        return hooks._create_wrapped_callback(backend)
    return hooks.catch_errors_wrapper(hooks.convert_frame_assert(backend), forced.hooks)


@contextlib.contextmanager
def apart(watch: Watch, backend: Callable[..., Any]) -> Iterator[None]:
    """Send every graph to `backend`, and afterwards forget only what was compiled meanwhile.

    `torch._dynamo.reset()` would throw away the user's own compilations. Dynamo keeps those on
    code objects, so each function that has any gets a copy of its code for the while.
    """
    hooks.USER_CACHES.require()
    # Dynamo's list of the code that it has met must not get ours, or every later call would search
    # all objects for functions to swap.
    theirs, ours = hooks.input_codes, type(hooks.input_codes)()
    used = (ref() for ref in theirs.seen)
    taken = {id(code) for code in used if code and _holds_users_work(code)}
    if taken and hooks.COMPILE_ARGUMENTS:  # it makes the function that wraps a layer of torch's
        taken.add(id(hooks.wrap_inline.__code__))
    functions = instances(types.FunctionType) if taken else ()
    swapped = [(f, f.__code__) for f in functions if id(f.__code__) in taken]
    cleanups = hooks.CleanupManager.instance
    earlier = set(cleanups.values)
    _backends.append(backend)
    try:
        for function, code in swapped:
            function.__code__ = _copy(code)
        with (
            watching(watch, private=True),
            # The former holds the sizes that Dynamo has seen change.
            hooks.USER_CACHES.replacing({"_CODE_STATE": None, "input_codes": ours}),
            # Inductor has Dynamo start again for each symbolic float that must be a constant, which
            # it can't do from the helper process.
            hooks.dynamo_config.patch(automatic_dynamic_shapes=False, specialize_float=True),
            torch.compiler.set_stance("default", force_backend=private_backend),
            hooks.COMPILE_ARGUMENTS.wrapping({"_callback_from_stance": _keeping_arguments}),
        ):
            yield
    finally:
        _backends.pop()
        for function, code in swapped:
            function.__code__ = code
        for key in cleanups.values.keys() - earlier:
            cleanups._remove_id(key)
        for code in filter(None, (ref() for ref in ours.seen)):
            if id(code) not in watch.seen:  # another thread compiled it meanwhile
                theirs.add(code)
        for code in watch.seen.values():
            hooks.reset_code(code)
        # Such as __compiled_fn_1, which only the code that was just thrown away refers to.
        for namespace, names in watch.namespaces.values():
            for name in filter(is_dynamos, namespace.keys() - names):
                del namespace[name]


def _holds_users_work(code: types.CodeType) -> bool:
    return is_users(code.co_filename) or bool(hooks._debug_get_cache_entry_list(code))


def _copy(code: types.CodeType) -> types.CodeType:
    consts = tuple(_copy(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    return code.replace(co_consts=consts)
