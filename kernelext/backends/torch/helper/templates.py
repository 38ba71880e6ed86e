"""This module picks among Inductor's templates, where the real card would time them all."""

import ast
import contextlib
import importlib.util
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor.launches import CHOICES
from kernelext.backends.torch.inductor.settings import AUTOTUNING
from kernelext.backends.torch.triton import source
from kernelext.backends.torch.triton.candidates import Template
from kernelext.targets.table import Target

_TUNED = ("BLOCK", "num_", "k_split", "waves_per_eu", "matrix_instr", "kpack", "USE_TMA")


@contextlib.contextmanager
def untimed(target: Target) -> Iterator[None]:
    """Have Inductor take the first Triton template, and note the others on it."""
    with contextlib.ExitStack() as stack:
        if target.device_type != "cuda":
            stack.enter_context(hooks.inductor_config.patch(dict.fromkeys(AUTOTUNING, False)))
        else:
            wrappers: dict[str, Any] = {"AlgorithmSelectorCache.__call__": _select}
            if not importlib.util.find_spec("triton"):
                wrappers |= _WITHOUT_TRITON
            stack.enter_context(hooks.TEMPLATES.wrapping(wrappers))
        yield


def _select(select: Any, cache: Any, name: str, choices: list[Any], *args: Any, **kw: Any) -> Any:
    choices = [choice for choice in choices if choice is not None]
    if len(choices) > 1:
        templates = (each for each in choices if isinstance(each, hooks.TritonTemplateCaller))
        if first := next(templates, None):
            others = (each for each in choices if each is not first)
            setattr(first.make_kernel_render, CHOICES, tuple(map(_described, (first, *others))))
        choices = [first or choices[0]]
    return select(cache, name, choices, *args, **kw)


def _described(choice: Any) -> str:
    if isinstance(choice, hooks.ExternKernelCaller):
        return f"{choice.name}: a library call"
    is_numbered = isinstance(choice, hooks.TritonTemplateCaller)
    values = [each for each in choice.description.split(", ") if each.startswith(_TUNED)]
    name = choice.name.rpartition("_")[0] if is_numbered else choice.name
    if not is_numbered:
        return f"{name}: {', '.join(values)}"
    template = Template(f"{name}: {', '.join(values)}")
    template.text = Path(choice.bmreq.module_path).read_text("utf-8")
    template.grid = source.trimmed(choice.bmreq.extra_args[-3:])
    template.values = {"template": name.removeprefix("triton_")}
    for key, value in re.findall(r"(\w+)=(\d+|True|False)\b", choice.description):
        if key.startswith((*_TUNED, "GROUP_M")):
            template.values[key] = ast.literal_eval(value)
    return template


def _unloaded(load: Any, code: str, extra: str = "", **kwargs: Any) -> Any:
    """Inductor imports each template, only to time it, and that would import Triton."""
    key, path = hooks.PyCodeCache.write(code, extra)
    return types.SimpleNamespace(key=key, __file__=path)


def _config(make: Any, heuristic: Any, num_stages: int, num_warps: int, **kwargs: Any) -> Any:
    return types.SimpleNamespace(kwargs=kwargs, num_stages=num_stages, num_warps=num_warps)


_WITHOUT_TRITON = {
    "PyCodeCache.load": _unloaded,
    "BaseConfigHeuristic.triton_config": _config,
    "get_backend_options": lambda ask: {},  # Inductor then takes the defaults that Triton has
}
