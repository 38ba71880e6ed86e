"""In the helper: calls back into the notebook, which is waiting for its request's result."""

from typing import Any

from kernelext.worker.channel import Channel

channels: list[Channel] = []  # the one that the server listens on


def call(function: str, *args: Any) -> Any:
    channels[0].send(("call", (function, args)))
    return channels[0].receive()
