"""This module puts stand-ins into a value, which for a tuple means making it again."""

from typing import Any


def substitute(value: Any, stand_ins: dict[int, Any]) -> Any:
    """Return the value's stand-in, or else the value. A tuple that holds one is rebuilt."""
    if id(value) in stand_ins or not issubclass(type(value), tuple):
        return stand_ins.get(id(value), value)
    done: dict[int, Any] = {}
    pending = [value]  # tuples can nest more deeply than calls can
    while pending:
        old = pending[-1]
        inner = [x for x in old if issubclass(type(x), tuple) and id(x) not in done]
        if inner := [each for each in inner if id(each) not in stand_ins]:
            pending += inner
            continue
        items = [stand_ins.get(id(x), done.get(id(x), x)) for x in pending.pop()]
        if all(new is each for new, each in zip(items, old, strict=True)):
            done[id(old)] = old
        else:
            is_named = hasattr(old, "_fields") and hasattr(old, "_make")
            done[id(old)] = old._make(items) if is_named else type(old)(items)
    return done[id(value)]
