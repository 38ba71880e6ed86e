"""This module ships JAX's arrays, Refs, pytree classes and settings.

An array on one device arrives on the other machine's default device. A sharded one keeps its
sharding, for which the engine needs the same devices. It comes back whole if it is on devices
that the notebook didn't name.
"""

import contextlib
import dataclasses
import functools
import gc
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks
from kernelext.cell.program import Program
from kernelext.features.engine import memory
from kernelext.features.engine.packing import Packer, Refused
from kernelext.features.engine.parcels import Call, Unpacker
from kernelext.features.engine.settings import Setting

_REGISTRY = jax.tree_util.default_registry
_OPTIONS = (
    *("enable_x64", "default_matmul_precision", "default_prng_impl", "threefry_partitionable"),
    *("numpy_rank_promotion", "numpy_dtype_promotion", "debug_nans", "debug_infs", "disable_jit"),
)


def reduce(packer: Packer, value: Any) -> Any:
    """Return how to pickle one of JAX's objects, or None to leave it to the packer."""
    kind = type(value)
    if issubclass(kind, jax.core.Tracer):
        raise Refused("It is a tracer, which has no values.")
    if issubclass(kind, jax.Ref):
        return jax.new_ref, (value[...],)
    if issubclass(kind, jax.custom_vjp | jax.custom_jvp):  # whose `__new__` wants its function
        return object.__new__, (kind,), vars(value)
    if issubclass(kind, jax.Device):
        reduced: Any = _device, (packer, value.platform, value.id)
    elif issubclass(kind, jax.Array):
        reduced = _reduce_array(packer, value)
    else:
        return None
    packer.packages.add("jax")
    packer.rebuilt.add(id(value))
    return reduced


def _reduce_array(packer: Packer, array: Any) -> Any:
    if array.is_deleted():
        return _deleted, ()
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return _keys, (jax.random.key_data(array), str(jax.random.key_impl(array)))
    if array.weak_type:  # only JAX's own pickling keeps that
        return None
    values: Any = np.asarray(array)
    if values.size:
        about = values.dtype, values.shape, values.strides, False
        values = Call(memory.array_at, (packer.place(memory.alone(values)), *about))
    is_kept = len(array.devices()) > 1 and packer.may_name(array.devices())
    return _array, (values, array.sharding if is_kept else None)


def _array(values: np.ndarray, sharding: Any) -> Any:
    with jax.enable_x64(True):  # so that it keeps its dtype, whatever the setting is just now
        return jax.device_put(values, sharding)


def _deleted() -> Any:
    array = jax.numpy.zeros(1)
    array.delete()
    return array


def _keys(data: Any, implementation: str) -> Any:
    return jax.random.wrap_key_data(data, impl=implementation)


def _device(arrival: Unpacker, platform: str, number: int) -> Any:
    for client in hooks.backends().values():
        for device in client.local_devices():
            if (device.platform, device.id) == (platform, number):
                arrival.devices.add(device)
                return device
    raise LookupError(f"JAX has no {platform} device {number} on that machine")


def by_name(value: Any, name: str) -> None:
    """A name of JAX's means the same in every process."""


def registration(kind: type) -> Callable[[type], None] | None:
    """Return a function that makes a class's copy a pytree, if the class is one."""
    is_needless = inspect.isabstract(kind) or type(kind).__module__.startswith("equinox.")
    if is_needless or not (found := _registered(kind)):
        return None
    first, second = found
    if not callable(first):
        return functools.partial(_register_fields, first, second)
    is_jaxs = inspect.isfunction(first) and first.__module__.startswith("jax.")
    given = inspect.getclosurevars(first).nonlocals if is_jaxs else {}
    with_keys = given.get("flatten_with_keys") or vars(kind).get("tree_flatten_with_keys")
    return functools.partial(_register_functions, (first, second, with_keys))


def _registered(kind: type) -> tuple[Any, ...]:
    """Return a pytree's two functions, or a dataclass's fields of data and of metadata.

    JAX doesn't publish these, but the garbage collector sees them, after the class itself twice.
    """
    held = gc.get_referents(_REGISTRY)
    pairs = enumerate(itertools.pairwise(held))
    at = next((at for at, (key, own) in pairs if key is kind and own is kind), None)
    if at is None:
        return ()
    rest = held[at + 2 :]
    fields = list(itertools.takewhile(lambda each: isinstance(each, str), rest))
    if not fields and rest and not (rest[1:] and rest[0] is rest[1]):
        return tuple(rest[:2])
    blank: Any = object.__new__(kind)
    for name in fields:
        object.__setattr__(blank, name, None)
    count = len(list(_REGISTRY.flatten_one_level(blank)[0]))
    return fields[:count], fields[count:]


def _register_functions(functions: tuple[Any, ...], kind: type) -> None:
    if not _registered(kind):  # a base class may have done it, or an earlier cell
        jax.tree_util.register_pytree_node(kind, *functions)


def _register_fields(data: list[str], meta: list[str], kind: Any) -> None:
    if not (found := _registered(kind)):
        every = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        dropped = [each.name for each in every if each.init and each.name not in (*data, *meta)]
        jax.tree_util.register_dataclass(kind, data, meta, dropped)
    elif found != (data, meta):
        raise TypeError(f"A base of {kind.__name__} made it a pytree before it had its fields")


def is_followed(value: Any) -> bool:
    return issubclass(type(value), jax.Ref)


def state(ref: Any, signature: Callable[[Any], Any]) -> Any:
    return signature(ref[...])


def steps(
    packer: Packer, states: list[tuple[Any, Any]], signature: Callable[[Any], Any]
) -> Iterator[tuple[Any, ...]]:
    """Yield the function, the target and the arguments that repeat each change since `states`."""
    for ref, before in states:
        if state(ref, signature) != before:
            yield _write, ref, (ref[...],)


def _write(ref: Any, values: Any) -> None:
    ref[...] = jax.device_put(values, ref[...].sharding)


def settle(objects: list[Any], old: set[int]) -> None:
    """JAX's arrays need no moving once they are back."""


def mark_lasting(packer: Packer, program: Program) -> list[tuple[Hashable, Any]]:
    """A compiled JAX cell is found again by its program, and not by any object's identity."""
    return []


def keep_lasting(named: list[tuple[Hashable, Any]]) -> None:
    pass


borrowed = contextlib.nullcontext


def _option(name: str) -> Setting:
    return lambda: jax.config.values[name], functools.partial(jax.config.update, name)


def _mesh() -> Any:
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else mesh


SETTINGS = {name: _option(f"jax_{name}") for name in _OPTIONS}
ONE_WAY: dict[str, Setting] = {"mesh": (_mesh, jax.set_mesh)}
