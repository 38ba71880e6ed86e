"""This module spells a Ref's values briefly, but with enough digits to show a write's change."""

import re
from typing import Any

from kernelext.model.sparse import values

_LONGEST = 7  # characters: a value that is no longer is shown in full


def full(value: Any) -> str:
    return f"key {value['key'].tolist()}" if value.dtype.names else values.full(value)


def brief(*moments: Any) -> list[str]:
    """Spell one element's value, or its values before and after. Those that differ read so."""
    texts = list(map(_brief, moments))
    if len(moments) == 1 or texts[0] != texts[1]:
        return texts
    exact = list(map(full, moments))
    if exact[0] == exact[1]:
        return texts
    is_real = not moments[0].dtype.names and moments[0].dtype.kind not in "iuc"
    longer = ([_rounded(value, digits) for value in moments] for digits in range(4, 17) if is_real)
    return next((each for each in longer if each[0] != each[1]), exact)


def _brief(value: Any) -> str:
    if value.dtype.names:
        return f"…{int(value['key'][-1]) % 0x10000:04x}"
    if value.dtype.kind in "bc":
        return _short_exponents(values.brief(value))
    text, size = values.full(value), abs(float(value))
    if len(text) <= _LONGEST or (value.dtype.kind in "iu" and size < 1e9):
        return _short_exponents(text)
    return f"{float(value):.0f}" if 999.5 <= size < 1e7 else _rounded(value, 3)


def _rounded(value: Any, digits: int) -> str:
    return _short_exponents(f"{float(value):.{digits}g}")


def _short_exponents(text: str) -> str:
    return re.sub(r"e\+?(-?)0?", r"e\1", text) if "e" in text else text
