"""This module lets the helper process call a function in the notebook that is waiting for it."""

from typing import Any

from kernelext.worker.channel import Channel

channels: list[Channel] = []  # the server puts its channel to the notebook here


def call(function: str, *args: Any) -> Any:
    channels[0].send(("call", (function, args)))
    return channels[0].receive()
