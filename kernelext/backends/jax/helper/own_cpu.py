"""This module compiles for the notebook's own CPU, in a process that an interrupt can end."""

import jax
from jax.interpreters import mlir

from kernelext.backends.jax import hooks


def compile_to_bytes(bytecode: bytes, device_ids: list[int], options: bytes) -> bytes:
    by_id = {device.id: device for device in jax.devices("cpu")}
    devices = hooks.DeviceList(tuple(by_id[each] for each in device_ids))
    client = devices[0].client
    with mlir.make_ir_context():
        module, given = hooks.Module.parse(bytecode), hooks.CompileOptions.ParseFromString(options)
        return bytes(client.serialize_executable(client.compile_and_load(module, devices, given)))
