"""In the kernel: what the user has, what is held on to, and whether a result is current."""

import gc
import hashlib
import logging
import os
import random
import re
import resource
import sys
import threading
import types
import warnings

import jax
import numpy as np
import psutil
import torch
from IPython import get_ipython

from kernelext.worker import helper

OPS = ("sin", "cos", "tanh", "erf")
_RESULTS = {"r", "before", "out", "scaled"}  # what the day's magics bind


def state():
    """By name, a digest of all that no magic may change, however it ends."""
    shell = get_ipython()
    names = {n: v for n, v in shell.user_ns.items() if n[0] != "_" and n not in _RESULTS}
    model, opt = names["model"], names["opt"]
    tensors = [names["x"], names["w"], *model.state_dict().values()]
    tensors += [p.grad for p in model.parameters()]
    tensors += [value for each in opt.state.values() for value in each.values()]
    arrays = [names["u"], names["params"]["w"], names["ref"][...]]
    dynamo = sys.modules.get("torch._dynamo")
    found = {
        "names": sorted((name, id(value)) for name, value in names.items()),
        "tensors": [(t.tolist(), t.requires_grad, type(t)) for t in tensors],
        "arrays": [np.asarray(array).tolist() for array in arrays],
        "functions": [id(names[name].__code__) for name in ("act", "branchy", "step")],
        "random state": (random.getstate(), torch.get_rng_state().tolist()),
        "torch's modes": (
            torch.is_grad_enabled(),
            torch.get_default_device(),
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
            torch._C._is_torch_function_enabled(),
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
            torch._C._functorch.peek_interpreter_stack(),
            torch._C._dynamo.eval_frame.get_eval_frame_callback(),
            torch._guards.TracingContext.try_get(),
            torch.compiler.is_compiling(),
            torch.autograd._profiler_enabled(),
            torch.nn.Module.__call__,
        ),
        "Dynamo's settings": (
            (dynamo.eval_frame._stance.backend, dynamo.eval_frame._stance.stance)
            if dynamo
            else (None, "default"),
            dynamo.config.recompile_limit if dynamo else 8,
        ),
        "JAX's settings": (jax._src.core.trace_state_clean(), jax._src.config.trace_context()),
        "logging": (logging.root.manager.disable, os.fstat(2).st_ino, sys.stdout, sys.stderr),
        "warnings": warnings.showwarning,
    }
    digests = {k: hashlib.sha1(repr(v).encode()).hexdigest()[:8] for k, v in found.items()}
    return digests | {"hooks": _hooks()}


def _hooks():
    """Our functions that stand in a framework's module or class."""
    names = [name for name in list(sys.modules) if name.startswith(("torch", "jax"))]
    owners = [sys.modules[name] for name in names]
    owners += [v for module in owners for v in vars(module).values() if issubclass(type(v), type)]
    return sorted(
        {
            f"{owner.__name__}.{name}"
            for owner in owners
            for name, value in vars(owner).items()
            if type(value) is types.FunctionType and "/kernelext/" in value.__code__.co_filename
        }
    )


def limit_files(size):
    helper.call("resource:setrlimit", resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def usage():
    gc.collect()
    kernel, child = psutil.Process(), helper.pid and psutil.Process(helper.pid)
    view = getattr(sys.modules.get("kernelext.views.widget"), "View", ())
    kinds = [type(each) for each in gc.get_objects()]
    return {
        "kernel MB": kernel.memory_info().rss >> 20,
        "helper MB": child.memory_info().rss >> 20 if child else 0,
        "open files": kernel.num_fds(),
        "helper's open files": child.num_fds() if child else 0,
        "threads": threading.active_count(),
        "widgets in memory": sum(issubclass(kind, view) for kind in kinds),
        "hidden names": sum(name.startswith("__") for name in get_ipython().user_ns),
    }


def shows(stage, op, rows):
    """Whether it has the helper function's present operation alone, at the present shape."""
    found = {(word, node.shapes) for node in stage.nodes for word in re.split(r"\W+", node.op)}
    return {each for each in found if each[0] in OPS} == {(op, ((rows, 8),))}


def computes(trace, op):
    words = {word for kernel in trace.kernels for word in re.findall("[a-z]+", str(kernel.ops))}
    words |= {"sin"} if "sine" in words else {"cos"} if "cosine" in words else set()  # HLO's names
    return words & {*OPS} == {op}


def compiled(result):
    """Past its recompile limit, Dynamo would run it eagerly."""
    return not any(finding.kind == "fallback" for finding in result.findings)


def close(got, expected):
    return got.shape == expected.shape and bool(np.allclose(got, expected, atol=1e-4))
