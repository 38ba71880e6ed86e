"""This module lists the names that `%op` takes, for the index, completion and suggestions."""

import difflib
import re
import sys
from collections.abc import Mapping
from typing import Any

from kernelext.backends.torch import native_functions
from kernelext.features.op import formulas, installed
from kernelext.model.op import Entry
from kernelext.model.op_search import PRIMITIVE_OF
from kernelext.support.errors import UsageError


def entries(namespace: Mapping[str, Any]) -> tuple[Entry, ...]:
    """List all operators. An imported framework is asked, and another's files are only read."""
    primitives = dict.fromkeys(installed.primitives(), "")
    if sys.modules.get("jax"):
        from kernelext.features.op.jax import registry as jax_registry

        primitives = dict.fromkeys(installed.sparse_primitives(), "")
        for name, primitive in jax_registry.primitives(namespace).items():
            primitives[name] = _first_sentence(jax_registry.documentation(primitive)[1])
    operators = {f"aten.{name}": schema for name, schema in installed.aten().items()}
    if sys.modules.get("torch"):
        from kernelext.features.op.torch import registry as torch_registry

        operators |= torch_registry.schemas(beyond=operators)
    documented_first = sorted(primitives, key=lambda name: (not primitives[name], name))
    return (
        *(Entry(name, "jax", primitives[name]) for name in documented_first),
        *(Entry(name, "torch", operators[name]) for name in sorted(operators, key=_public_first)),
    )


def completions(prefix: str, namespace: Mapping[str, Any]) -> list[str]:
    lead = next(filter(prefix.startswith, ("torch.ops.", "jax.lax.", "lax.", "")))
    wanted = {"torch.ops.": ["torch"], "": ["jax", "torch"]}.get(lead, ["jax"])
    typed = prefix.removeprefix(lead).replace("::", ".")
    names = [entry.name for entry in entries(namespace) if entry.framework in wanted]
    if typed.count(".") == 2 and installed.aten():  # an overload, as in `aten.add.Tensor`
        names = [f"aten.{name}" for name in native_functions.entries()]
        if sys.modules.get("torch"):
            from kernelext.features.op.torch import registry

            names = list(registry.overloads(typed.rpartition(".")[0]))
    found = [prefix + name[len(typed) :] for name in names if name.startswith(typed)]
    if typed and "." not in typed:  # `soft` offers `aten.softmax`
        found += [lead + name for name in names if name.startswith(f"aten.{typed}")]
    return sorted(found, key=lambda name: (not name.startswith(prefix), "._" in name, name))


def unknown(name: str, namespace: Mapping[str, Any], framework: str | None = None) -> UsageError:
    names = [e.name for e in entries(namespace) if framework in (None, e.framework)]
    *space, last = re.split(r"\.|::", name.removeprefix("torch.ops."))
    names = [each for each in names if each.split(".")[:-1] == space] * bool(space) or names
    by_last: dict[str, list[str]] = {}
    for each in names:
        by_last.setdefault(each.rpartition(".")[2], []).append(each)
    near = [n for match in difflib.get_close_matches(last, by_last, 3) for n in by_last[match]]
    near = [PRIMITIVE_OF[last]] if PRIMITIVE_OF.get(last) in names else near
    hint = f"Did you mean {', '.join(near[:4])}?" if near else "%op alone lists them all."
    return UsageError(f"Unknown operator {name!r}. {hint}")


def _first_sentence(doc: str) -> str:
    sentence = " ".join(doc.partition("\n\n")[0].split()).partition(". ")[0]
    sentence = formulas.spelled_out(re.sub(r":? *:math:`[^`]*`\.?$|~", "", sentence))
    return re.sub(r":\w+:|`_?", "", sentence).rstrip(".")


def _public_first(name: str) -> tuple[bool, bool, str]:
    return not name.startswith("aten."), "._" in name, name
