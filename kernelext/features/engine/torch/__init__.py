"""This package ships PyTorch's objects and settings. `jax.py` has the same names for JAX."""

from kernelext.features.engine.torch.changes import is_followed, settle, state, steps
from kernelext.features.engine.torch.lasting import keep_lasting, mark_lasting
from kernelext.features.engine.torch.objects import by_name, reduce, registration
from kernelext.features.engine.torch.settings import ONE_WAY, SETTINGS, borrowed

__all__ = [
    "ONE_WAY",
    "SETTINGS",
    "borrowed",
    "by_name",
    "is_followed",
    "keep_lasting",
    "mark_lasting",
    "reduce",
    "registration",
    "settle",
    "state",
    "steps",
]
