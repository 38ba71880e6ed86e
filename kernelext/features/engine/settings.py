"""This module carries random state, and the settings that change results, to an engine and back."""

import importlib
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it

_PYTHON: dict[str, Setting] = {
    "random": (random.getstate, random.setstate),
    "numpy": (
        lambda: pickle.dumps(np.random.get_state(legacy=False)),
        lambda state: np.random.set_state(pickle.loads(state)),
    ),
    "numpy printing": (np.get_printoptions, lambda chosen: np.set_printoptions(**chosen)),
    "numpy errors": (np.geterr, lambda chosen: np.seterr(**chosen)),
}


def read(frameworks: Iterable[str], leaving: bool = False) -> dict[str, Any]:
    """Return the values by framework and name. `leaving` adds those that never come back."""
    names = sorted({"python", *frameworks})
    return {name: {key: get() for key, (get, _) in _table(name, leaving).items()} for name in names}


def write(values: dict[str, Any]) -> None:
    for name, chosen in values.items():
        table = _table(name, True)
        for key, value in chosen.items():
            if table[key][0]() != value:
                table[key][1](value)


def changed(before: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {key: value for key, value in now.items() if before[name][key] != value}
        for name, now in read(before).items()
    }


def _table(name: str, leaving: bool) -> dict[str, Setting]:
    if name == "python":
        return _PYTHON
    module = importlib.import_module(f"{__package__}.{name}")
    return {**module.SETTINGS, **(module.ONE_WAY if leaving else {})}
