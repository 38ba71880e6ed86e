"""This module labels the last graph's outputs from what Dynamo will return, with nothing run."""

import collections
from collections.abc import Iterator
from typing import Any

from kernelext.backends.torch import hooks

# Where a subclass of dict, list or tuple keeps its items, by release.
_BASES = ("_base_vt", "_dict_vt", "_list_vt", "_tuple_vt")


def labels(module: Any) -> tuple[str, ...]:
    """Call this from a Dynamo back end. An output that the cell doesn't return is labelled ""."""
    translator = hooks.InstructionTranslator.current_tx()
    assigned = translator.output.side_effects.store_attr_mutations
    returned = vars(translator.stack[-1].unwrap())["items"]
    pending = collections.deque((_constant(key) or "result", v) for key, v in returned.items())
    found: dict[Any, str] = {}
    seen = set()
    while pending:
        label, variable = pending.popleft()
        if id(variable := variable.unwrap()) in seen:
            continue
        seen.add(id(variable))
        if (proxy := vars(variable).get("proxy")) is not None:
            found.setdefault(proxy.node, label)
            continue
        attributes = [(f".{name}", value) for name, value in assigned.get(variable, {}).items()]
        pending += [(label + step, part) for step, part in (*attributes, *_items(variable))]
    return tuple(found.get(node, "") for node in module.graph.output_node().args[0])


def _items(variable: Any) -> Iterator[tuple[str, Any]]:
    """Yield a container's items. Any access but `vars` makes Dynamo evaluate a lazy variable."""
    bases = (base for name in _BASES if (base := vars(variable).get(name)) is not None)
    items = vars(next(bases, variable)).get("items")
    if isinstance(items, dict):
        yield from ((f"[{_constant(key)!r}]", value) for key, value in items.items())
    elif isinstance(items, list):
        fields = getattr(variable.python_type(), "__match_args__", ())
        for at, value in enumerate(items):
            yield f".{fields[at]}" if at < len(fields) else f"[{at}]", value


def _constant(key: Any) -> Any:
    return key.vt.as_python_constant() if key.vt.is_python_constant() else ...
