"""This module finds operators by what a person types. The index's widget has the same rules."""

import difflib
import re
from collections.abc import Iterable

# These are the names of jax.numpy's and jax.nn's functions, by the primitive that does their work.
FUNCTIONS = {
    "broadcast_in_dim": ("broadcast_to",),
    "conv_general_dilated": ("convolve",),
    "convert_element_type": ("astype",),
    "div": ("divide",),
    "dot_general": ("matmul", "dot", "einsum", "tensordot"),
    "gather": ("take",),
    "logistic": ("sigmoid",),
    "max": ("maximum",),
    "min": ("minimum",),
    "mul": ("multiply",),
    "pow": ("power",),
    "reduce_and": ("all",),
    "reduce_max": ("amax",),
    "reduce_min": ("amin",),
    "reduce_or": ("any",),
    "reduce_prod": ("prod",),
    "reduce_sum": ("sum", "mean"),
    "rev": ("flip",),
    "select_n": ("where",),
    "sub": ("subtract",),
}
PRIMITIVE_OF = {function: name for name, functions in FUNCTIONS.items() for function in functions}

_MODULES = {
    "jax": re.compile(r"(jax|lax|jnp)\.((lax|numpy|nn|linalg)\.)*"),
    "torch": re.compile(r"(torch|nn|f)\.((ops|nn|functional|tensor)\.)*"),
}
_SIMILAR = 0.75


def search(entries: Iterable[tuple[str, str, str]], text: str) -> list[str]:
    """Return the names that match, the best first. If none does, return those spelled alike."""
    text, wanted = text.strip().lower().replace("::", "."), None
    for framework, modules in _MODULES.items():
        if not wanted and (match := modules.match(text)):
            text, wanted = text[match.end() :], framework
    words = text.split()
    typed = re.sub(r"^((?:aten|prims)\.\w+)\..*|_p$", r"\1", "_".join(words))
    summaries = {
        name: summary for name, framework, summary in entries if wanted in (None, framework)
    }

    def tests(name: str) -> list[bool]:
        full = name.lower()
        short = full.rpartition(".")[2]
        return [
            typed in (full, short),
            _letters(typed) in (_letters(full), _letters(short))
            or typed in FUNCTIONS.get(name, ()),
            short.startswith(typed),
            typed in full or (_letters(typed) or typed) in _letters(short),
            all(word in f"{full} {summaries[name].lower()}" for word in words),
        ]

    if ranks := {name: passed.index(True) for name in summaries if any(passed := tests(name))}:
        return sorted(ranks, key=ranks.__getitem__)
    last = _letters(typed.rpartition(".")[2])
    alike = {
        name: difflib.SequenceMatcher(None, last, _letters(name.rpartition(".")[2].lower())).ratio()
        for name in summaries
    }
    return sorted((name for name in alike if alike[name] >= _SIMILAR), key=lambda n: -alike[n])


def _letters(name: str) -> str:
    return re.sub(r"[_.-]", "", name)
